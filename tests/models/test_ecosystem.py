"""Packed models under the real peft, accelerate, Trainer, trl and pipeline."""

import copy

import pytest
import torch
from support.models import MODELS, TOKENS, families, tiny_model, tiny_tokenizer, transformers
from support.quantized import assert_same_model, formats_of, packed_names

from onednn_ops import dequantize, load, optimize, save
from onednn_ops.integrations.transformers import OnednnOpsConfig

peft = pytest.importorskip("peft")
accelerate = pytest.importorskip("accelerate")


def lora(**options):
    return peft.LoraConfig(r=4, target_modules=["o_proj"], init_lora_weights=False, **options)


@pytest.mark.parametrize("peft_first", [False, True])
def test_adapters_and_heads_train_in_either_order(peft_first):
    config = tiny_model("mixtral").config
    model = transformers.MixtralForSequenceClassification(config)
    steps = [
        lambda model: optimize(model, weights="int4"),
        lambda model: peft.get_peft_model(model, lora(task_type="SEQ_CLS")),
    ]
    for step in steps[:: -1 if peft_first else 1]:
        model = step(model)
    model(TOKENS, labels=torch.tensor([1])).loss.backward()
    trained = {name for name, p in model.named_parameters() if p.grad is not None and p.grad.any()}
    assert (len(trained), sum("lora_" in name for name in trained)) == (5, 4)
    assert sum(name.endswith("o_proj.base_layer.weight") for name in packed_names(model)) == 2


@pytest.mark.parametrize("dora", [False, True])
def test_adapters_act_as_on_the_dequantized_model(dora):
    packed, results = optimize(tiny_model("qwen3_moe"), weights="int4"), []
    for base in dequantize(copy.deepcopy(packed)), packed:
        torch.manual_seed(0)
        model = peft.get_peft_model(base, lora(use_dora=dora))
        loss = model(TOKENS, labels=TOKENS).loss
        trained = [p for p in model.parameters() if p.requires_grad]
        results.append([loss, *torch.autograd.grad(loss, trained)])
    torch.testing.assert_close(*results)


def device_map(place):
    kept = "model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"
    return dict.fromkeys(kept, "cpu") | {"model.layers.1": place}


@pytest.mark.parametrize("optimize_first", [False, True])
def test_accelerate_offloads_packed_weights(optimize_first):
    model = tiny_model("mixtral")
    want = optimize(copy.deepcopy(model), weights="int4")
    if optimize_first:
        optimize(model, weights="int4")
    optimize(accelerate.cpu_offload(model, torch.device("cpu")), weights="int4")
    assert torch.equal(model(TOKENS).logits, want(TOKENS).logits)
    assert formats_of(model) == formats_of(want)
    assert all(parameter.is_meta for parameter in model.parameters())


@pytest.mark.parametrize("stored", [None, "int4"])
def test_a_device_map_with_a_disk(stored, tmp_path):
    source = optimize(tiny_model("mixtral"), weights=stored)
    save(source, tmp_path / "model")
    options = {"device_map": device_map("disk"), "offload_folder": tmp_path / "offload"}
    options |= {} if stored else {"quantization_config": OnednnOpsConfig("int4")}
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", **options)
    assert model.model.layers[1].mlp.experts.down_proj.is_meta
    want = optimize(source, weights="int4")(TOKENS).logits
    torch.testing.assert_close(model(TOKENS).logits, want)


def test_pipeline(tmp_path):
    model, tokenizer = optimize(tiny_model("qwen3_moe"), weights="int4"), tiny_tokenizer()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    pipe = transformers.pipeline("text-generation", tmp_path.as_posix(), device="cpu")
    assert_same_model(pipe.model, model)
    options = {"max_new_tokens": 4, "do_sample": False}
    (result,) = pipe("w3 w9", return_tensors=True, **options)
    assert result["generated_token_ids"] == model.generate(TOKENS[:, :2], **options)[0].tolist()


def arguments(kind, folder, **options):
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no"}
    steps = {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 2}
    return kind(folder, use_cpu=True, bf16=False, learning_rate=0.01, **quiet, **steps, **options)


def assert_resumes(make_trainer, folder):
    whole, resumed = make_trainer(), make_trainer()
    before = copy.deepcopy(whole.model.state_dict())
    whole.train()
    resumed.train(resume_from_checkpoint=str(folder / "checkpoint-1"))
    after = whole.model.state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed
    assert packed_names(whole.model)
    assert not changed & packed_names(whole.model)
    torch.testing.assert_close(resumed.model.state_dict(), after, rtol=0, atol=0)
    return whole.model


@families(*MODELS)
def test_trainer_saves_and_resumes(family, tmp_path):
    tiny_model(family).save_pretrained(tmp_path / "base")
    data = [{"input_ids": row, "labels": row} for row in torch.randint(3, 50, (4, 6))]

    def make_trainer():
        options = arguments(transformers.TrainingArguments, tmp_path)
        model = load(tmp_path / "base", weights="int4")
        return transformers.Trainer(model, options, train_dataset=data)

    model = assert_resumes(make_trainer, tmp_path)
    assert_same_model(load(tmp_path / "checkpoint-2"), model.eval())


@families(*MODELS)
def test_trl_trains_an_adapter_and_resumes(family, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tiny_model(family).save_pretrained(tmp_path / "base")
    data = datasets.Dataset.from_dict({"input_ids": torch.randint(3, 50, (4, 6)).tolist()})

    def make_trainer():
        return trl.SFTTrainer(
            load(tmp_path / "base", weights="int4"),
            arguments(trl.SFTConfig, tmp_path),
            train_dataset=data,
            processing_class=tiny_tokenizer(),
            peft_config=lora(task_type="CAUSAL_LM"),
        )

    assert_resumes(make_trainer, tmp_path)
