"""The forms for tools and for reranking."""

import json
import os
import subprocess

from tests.console.driving import LABELS, as_bars, bars_in, expect
from tests.support.chat_templates import CITIES, QUESTION, REMARK, THOUGHT, WEATHER
from tests.support.models import make_adapter


def test_a_chat_with_tools_shows_thinking_and_calls(visit, tenant, agent_folder):
    tenant.upload("agent", "llama", agent_folder)
    console = visit("try/chat?model=agent", tenant.key)
    console.field("Message").fill(QUESTION["content"])
    console.field("New tokens").fill("300")
    console.field("Tools").fill("[{")
    assert console.run().count() == 0
    assert "not JSON" in console.field("Tools").evaluate("area => area.validationMessage")
    console.field("Tools").fill(json.dumps([WEATHER]))
    pane = console.run()
    expect(pane.locator(".thinking span")).to_have_text(THOUGHT)
    expect(pane.locator(".written")).to_have_text(REMARK)
    expect(pane.locator(".call figcaption")).to_have_text(["Calls weather"] * 2)
    expect(pane.locator(".call code")).to_have_text([json.dumps({"city": city}) for city in CITIES])
    console.button("grpcurl").click()
    code = console.page.locator("pre").text_content()
    printed = subprocess.check_output(["sh", "-c", code], env=os.environ | {"LORAMUX_KEY": tenant.key})
    assert printed.count(b'"name": "weather"') == 2


def test_documents_are_reranked(visit, tenant, base_paths, folders, tmp_path):
    tenant.upload("ranker", "bert", make_adapter(base_paths["bert"], tmp_path, labels=["score"]))
    tenant.upload("intent", "bert", folders["intent"])
    console = visit("try/rerank", tenant.key)
    expect(console.field("Model").locator("option")).to_have_text(["ranker", "ranker@1"])
    console.field("Query").fill("card")
    console.field("Documents, one a line").fill("\n".join(LABELS))
    results = tenant.http.post("/v1/rerank", json={"model": "ranker", "query": "card", "documents": LABELS})
    rows = [
        {"label": LABELS[each["index"]], "score": each["relevance_score"]}
        for each in results.json()["results"]
    ]
    assert bars_in(console.run()) == as_bars(rows)
