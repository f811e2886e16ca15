"""Ships the top-level recipes/ folder inside the package, which setup.cfg cannot combine with `find:`."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["hf_lowres*"]), "hf_lowres.recipes.builtin"],
    package_dir={"hf_lowres": "hf_lowres", "hf_lowres.recipes.builtin": "recipes"},
)
