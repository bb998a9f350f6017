"""A model's identity, from files that the real libraries wrote."""

import hashlib
import json

import pytest

import kvferry
from kvferry import errors

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")


def tiny(tuned=None):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=512, hidden_size=64, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4
    )
    model = transformers.LlamaForCausalLM(config)
    if tuned is not None:
        model.state_dict()[tuned].add_(1e-3)
    return model


def test_a_spec_keeps_its_identity():
    groups = kvferry.CacheSpec.attention(1, 1, 8, "bf16").groups
    spec = kvferry.CacheSpec(1, groups, identity={"weights": "a"})
    assert kvferry.CacheSpec.from_json(spec.to_json()).identity == {"weights": "a"}
    assert kvferry.CacheSpec(1, groups).identity == {}
    with pytest.raises(errors.InvalidArgumentError, match="identity entry 'weights'"):
        kvferry.CacheSpec(1, groups, identity={"weights": "a\nb"})


def test_safetensors_are_known_by_every_tensor_and_not_by_their_files(tmp_path):
    tiny().save_pretrained(tmp_path / "whole")
    tiny().save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    assert len(list(tmp_path.glob("shards/*.safetensors"))) > 3
    identity = kvferry.model_identity(tmp_path / "whole")
    assert kvferry.model_identity(str(tmp_path / "shards")) == identity

    for name in tiny().state_dict():
        tiny(name).save_pretrained(tmp_path / "tuned")
        tuned = kvferry.model_identity(tmp_path / "tuned")
        assert [entry for entry in identity if tuned[entry] != identity[entry]] == ["weights"], name


def test_the_sample_is_the_one_that_the_docs_define(tmp_path):
    """Peers of other releases compare it, so it cannot change."""
    tiny().save_pretrained(tmp_path)
    hashed = hashlib.sha256()
    tensors = safetensors.load_file(tmp_path / "model.safetensors")
    for name, tensor in sorted(tensors.items()):
        data = tensor.numpy().tobytes()
        part = len(data) // 32
        if len(data) > 32 * 1024:
            data = b"".join(data[index * part + (part - 1024) // 2 :][:1024] for index in range(32))
        header = "F32" + str(list(tensor.shape)).replace(" ", "")
        hashed.update(f"{len(name)}:{name}".encode() + hashlib.sha256(header.encode() + data).digest())
    assert kvferry.model_identity(tmp_path)["weights"] == f"{hashed.hexdigest()[:32]} ({len(tensors)} tensors)"


def test_torch_files_are_known_by_every_tensor_and_not_by_their_files(tmp_path):
    def identify(name, model, shards=1):
        folder = tmp_path / name
        folder.mkdir(exist_ok=True)
        state = list(model.state_dict().items())
        files = {}
        for shard in range(shards):
            file = f"pytorch_model-{shard + 1:05}-of-{shards:05}.bin"
            torch.save(dict(state[shard::shards]), folder / file)
            files.update((tensor, file) for tensor, _ in state[shard::shards])
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
        return kvferry.model_identity(folder)["weights (pytorch)"]

    whole = identify("whole", tiny())
    assert identify("shards", tiny(), 3) == whole
    assert all(identify("tuned", tiny(name)) != whole for name in tiny().state_dict())

    (tmp_path / "shards" / "pytorch_model-00002-of-00003.bin").unlink()
    (tmp_path / "whole" / "pytorch_model-00001-of-00001.bin").write_text("version https://git-lfs.github.com/spec/v1")
    assert kvferry.model_identity(tmp_path / "shards") == kvferry.model_identity(tmp_path / "whole") == {}


def test_the_config_in_effect_replaces_the_folders(tmp_path):
    model = tiny()
    model.save_pretrained(tmp_path)
    own = kvferry.model_identity(tmp_path)
    assert kvferry.model_identity(tmp_path, config=model.config.to_dict()) == own
    overridden = {**model.config.to_dict(), "rope_parameters": {"rope_theta": 5e5}}
    assert kvferry.model_identity(tmp_path, config=json.dumps(overridden)) == {**own, "rope theta": "500000"}
    assert "weights" not in kvferry.model_identity(config=overridden)


def test_bad_arguments_are_refused(tmp_path):
    with pytest.raises(errors.InvalidArgumentError, match="is not a folder"):
        kvferry.model_identity(tmp_path / "absent")
    with pytest.raises(errors.InvalidArgumentError, match="not valid JSON"):
        kvferry.model_identity(config="{")
    with pytest.raises(errors.InvalidArgumentError, match="not a LlamaConfig"):
        kvferry.model_identity(config=transformers.LlamaConfig())
