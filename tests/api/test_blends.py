"""A blend through REST, gRPC and the command line, on a real engine."""

import math

import peft
import pytest
from grpc import StatusCode

from tests.api.rpcs import Rpcs
from tests.api.zoo import MASKED
from tests.cli.invoking import Cli
from tests.support.blends import blended_reference
from tests.support.models import make_adapter
from tests.support.reference import Reference

SOURCES = {"tone@1": 0.7, "legal@1": 0.3, "rude@1": -0.5}


@pytest.fixture(scope="module")
def folders(base_paths, tmp_path_factory):
    configs = {
        "tone": peft.LoraConfig(r=2, lora_alpha=4, target_modules=["query", "value"]),
        "legal": peft.LoraConfig(r=8, lora_alpha=8, target_modules=["query", "key"]),
        "rude": peft.LoraConfig(r=5, lora_alpha=16, target_modules=["intermediate.dense", "value"]),
    }
    return {
        name: make_adapter(
            base_paths["bert"], tmp_path_factory.mktemp(name), "fill-mask", seed, config=config
        )
        for seed, (name, config) in enumerate(configs.items())
    }


@pytest.fixture
def stocked(tenant, folders):
    for name, folder in folders.items():
        tenant.upload(name, "bert", folder)
    return tenant


def test_a_blend_answers_as_pefts_and_is_the_same_by_every_way(
    server, channel, stocked, folders, base_paths, tmp_path
):
    http, rpc, cli = stocked.http, Rpcs(channel, stocked.key), Cli(server.url, stocked.key)
    made = http.post("/v1/adapters/mix/blends", json={"sources": {"tone@1": 0.7, "legal": 0.3, "rude": -0.5}})
    assert (made.status_code, made.json()["method"], made.json()["sources"]) == (201, "LORA", SOURCES)
    again = rpc("BlendVersion", name="mix", sources=SOURCES)
    assert (again.created, again.version.digest) == (False, made.json()["digest"])
    assert (
        "already there as mix@1" in cli("adapters", "blend", "mix", "rude=-.5", "tone=0.7", "legal=3e-1").ok
    )

    assert http.post("/v1/adapters/mix/blends?activate=false", json={"sources": {"tone": 2}}).is_success
    assert rpc("BlendVersion", name="mix", sources={"tone": 3}, activate=False).created
    shown = cli("adapters", "blend", "mix", "tone=4", "--no-activate").ok
    assert all(text in shown for text in ("Blended mix@4", "tone@1=4.0", "100% to version 1"))
    for name in folders:
        http.delete(f"/v1/adapters/{name}").raise_for_status()
    assert dict(rpc("GetAdapter", name="mix").adapter.versions[0].sources) == SOURCES
    assert "mix@1 is a blend of legal@1=0.3 rude@1=-0.5 tone@1=0.7." in cli("adapters", "show", "mix").ok

    weights = dict(zip(folders.values(), SOURCES.values(), strict=True))
    reference = blended_reference(base_paths["bert"], "fill-mask", weights)
    answer = http.post("/v1/models/mix/fill-mask", json={"inputs": MASKED}).json()
    expected = dict(reference.fill_mask(MASKED)[0])
    assert {each["token"]: each["score"] for each in answer} == pytest.approx(expected, rel=1e-4)
    cli.json("adapters", "pull", "mix", "--out", tmp_path)
    pulled = Reference(base_paths["bert"], "fill-mask", tmp_path)
    assert (pulled.outputs(MASKED).logits - reference.outputs(MASKED).logits).abs().max() < 1e-4


def test_refusals_reach_the_caller(server, channel, tenant, folders):
    tenant.upload("tone", "bert", folders["tone"])
    for body, status, reason in [
        ("{}", 400, "`sources` is required"),
        ('{"sources": {"tone": "0.7"}}', 400, "`sources.tone` must be a number"),
        ('{"sources": {"tone": true}}', 400, "`sources.tone` must be a number"),
        ('{"sources": {"tone": NaN}}', 400, "not valid JSON"),
        ('{"sources": {"tone": 1e300}}', 400, "weights are so large"),
        ('{"sources": {"bert": 1}}', 404, "no adapter `bert`"),
    ]:
        response = tenant.http.post(
            "/v1/adapters/mix/blends", content=body, headers={"content-type": "application/json"}
        )
        assert (response.status_code, reason in response.json()["error"]) == (status, True), response.text
    refusal = Rpcs(channel, tenant.key).refusal("BlendVersion", name="mix", sources={"tone": math.inf})
    assert (refusal.code(), "finite" in refusal.details()) == (StatusCode.INVALID_ARGUMENT, True)
    cli = Cli(server.url, tenant.key)
    for source in ("tone", "tone=nan", "tone=0,7", "=1"):
        assert "such as tone@2=0.7" in cli("adapters", "blend", "mix", source).error
    assert "named twice" in cli("adapters", "blend", "mix", "tone=1", "tone=2").error
    assert tenant.http.get("/v1/adapters/mix").status_code == 404
