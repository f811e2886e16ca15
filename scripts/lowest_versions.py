"""Print setup.cfg's lower bounds as a pip constraints file."""

import re
from configparser import ConfigParser
from pathlib import Path

if __name__ == "__main__":
    setup = ConfigParser()
    setup.read(Path(__file__).parents[1] / "setup.cfg", encoding="utf-8")
    for name, version in re.findall(r"([\w-]+)(?:\[\w+\])?>=([\w.]+)", setup["options"]["install_requires"]):
        print(f"{name}=={version}")
