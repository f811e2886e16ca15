from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from hf_lowres import Translator, UserError, push, run

from fixtures import toys

EXPECTED_FILES = {"README.md", "config.json", "generation_config.json", "hf_lowres.json", "model.safetensors"}
EXPECTED_FILES |= {"source.spm", "target.spm", "tokenizer_config.json", "vocab.json"}


def run_finetune(model, **overrides):
    data = toys.write_tsv("secret-client.tsv", toys.TRAIN)
    return run("finetune", {"training.max_steps": 2}, model=model, src="en", tgt="de", train=data, **overrides)


def test_run_pushes_private_model_and_card_without_user_text(hub, toy, tmp_path):
    hub.add("lab/base", toy(trained=True), **{"README.md": b"---\nlicense: cc-by-4.0\n---\n"})
    del hub.repos["lab/base"].files["hf_lowres.json"]
    result = run_finetune("lab/base", push="me/tuned")
    repo = hub.repos["me/tuned"]
    assert repo.private
    assert set(repo.files) - {"added_tokens.json", "special_tokens_map.json"} == EXPECTED_FILES
    secrets = ["secret-client", str(tmp_path), *(side for pair in toys.TRAIN for side in pair)]
    assert not [secret for secret in secrets if any(secret.encode() in content for content in repo.files.values())]

    card = ModelCard(repo.files["README.md"].decode())
    assert (card.data.language, card.data.base_model, card.data.license) == (["en", "de"], "lab/base", "cc-by-4.0")
    assert f"{result.metrics['test'][0]['after']['chrf']:.1f}" in card.text
    namespace = {}
    exec(card.text.split("```python")[1].split("```")[0], namespace)
    assert namespace["name"] == "me/tuned"
    assert namespace["translate"]("red dog sees here.") == Translator("me/tuned")("red dog sees here.")


@pytest.mark.parametrize(
    ("token", "repo", "message"),
    [
        (None, "me/new", "needs a Hub token"),
        ("expired", "me/new", "HTTP 401"),
        ("read-token", "me/new", "is read-only"),
        ("narrow-token", "me/new", "HTTP 403"),
        ("narrow-token", "me/private", "HTTP 403"),
        ("write-token", "them/new", "writable namespaces are me, lab"),
        ("write-token", "me/public", "exists and is public"),
        ("write-token", "me/no spaces", "not a Hub repository name"),
    ],
)
def test_run_validates_push_before_training(hub, toy, monkeypatch, token, repo, message):
    if token:
        monkeypatch.setenv("HF_TOKEN", token)
    else:
        monkeypatch.delenv("HF_TOKEN")
    hub.add("me/public")
    hub.add("me/private", private=True)
    with pytest.raises(UserError, match=message):
        run_finetune(toy(), push=repo)
    assert not Path("runs").exists()


def test_dry_run_creates_no_repository(hub, toy):
    assert "push: me/later" in run_finetune(toy(), push="me/later", dry_run=True)
    assert not hub.repos


def test_push_deletes_stale_model_files_and_publishes_on_request(hub, toy):
    hub.add("me/model", toy("t5"), private=True, **{"notes.txt": b"mine"})
    assert push(toy(trained=True), "model") == f"{hub.url}/me/model"
    repo = hub.repos["me/model"]
    assert "tokenizer.json" not in repo.files
    assert repo.files["notes.txt"] == b"mine"
    with pytest.raises(UserError, match=r"would also publish its notes\.txt"):
        push(toy(trained=True), "model", public=True)
    del repo.files["notes.txt"]
    push(toy(trained=True), "model", public=True)
    assert not repo.private


@pytest.mark.parametrize("push_to_hub", [False, True])
def test_trainer_pushes_only_model_files(hub, toy, push_to_hub):
    trainer = toys.create_trainer(toy(), hub_model_id="me/notebook", push_to_hub=push_to_hub)
    Path("out/pairs.tsv").write_text("private", encoding="utf-8")
    trainer.train()
    if not push_to_hub:
        trainer.push_to_hub()
    repo = hub.repos["me/notebook"]
    assert repo.private
    assert set(repo.files) - {"added_tokens.json", "special_tokens_map.json"} == EXPECTED_FILES
