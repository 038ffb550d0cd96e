"""Uploads and releases, through the page."""

import re
import shutil
import zipfile

from tests.adapterhub.record import restore
from tests.console.driving import LABELS, expect, set_traffic, traffic_of


def test_a_dropped_training_folder_is_uploaded_and_its_notices_are_shown(visit, tenant, folders, tmp_path):
    folder = shutil.copytree(folders["unlabelled"], tmp_path / "my run 😀")
    shutil.copytree(folders["retrained"], folder / "checkpoint-500")
    (folder / "optimizer.pt").write_bytes(b"large")
    console = visit("adapters", tenant.key)
    console.drop(folder)
    expect(console.field("Name")).to_have_value("my-run-")
    chosen = console.page.locator(".chosen")
    expect(chosen).to_contain_text("adapter_model.safetensors")
    expect(chosen).to_contain_text(f"{len(list(folder.rglob('*.*'))) - 2} other files will not be sent.")
    console.field("Name").fill("intent")
    console.button("Upload").click()

    expect(console.page.locator(".outcome")).to_contain_text("intent@1 is uploaded. Traffic is now @1 100%.")
    expect(console.page.locator(".adapters li")).to_contain_text("1 version on bert")
    same = tenant.try_upload("intent", "bert", folders["unlabelled"])
    assert same.status_code == 200
    notices = [notice.replace("`", "") for notice in same.json()["notices"]]
    assert notices
    assert console.field("Notices").locator("li").all_text_contents() == notices

    console.drop(folder)
    expect(console.field("Name")).to_have_value("my-run-")
    console.field("Name").fill("intent")
    console.page.get_by_text("Task and label names").click()
    console.field("Labels, one a line").fill("\n".join(LABELS))
    console.button("Upload").click()
    console.follow("intent@2", "intent")
    assert console.page.locator(".labels").first.locator("li").all_text_contents() == LABELS


def test_a_sentence_transformers_folder_is_sent_with_its_subfolders(visit, tenant, folders, tmp_path):
    folder = shutil.copytree(folders["intent"], tmp_path / "embedder")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text("{}")
    console = visit("adapters", tenant.key)
    console.drop(folder)
    console.button("Upload").click()
    expect(console.page.locator(".outcome")).to_contain_text("embedder@1 is uploaded.")
    assert b"1_Pooling/config.json" in tenant.http.get("/v1/adapters/embedder/versions/1/archive").content


def test_an_adapterhub_folder_is_sent_with_its_head(visit, tenant, tmp_path):
    folder = restore("bert/pfeiffer", tmp_path / "tagger")
    console = visit("adapters", tenant.key)
    console.drop(folder)
    console.button("Upload").click()
    expect(console.page.locator(".outcome")).to_contain_text("tagger@1 is uploaded.")
    assert tenant.http.get("/v1/adapters/tagger").json()["versions"][0]["labels"] == ["O", "B-LOC", "I-LOC"]


def test_a_wrong_folder_is_explained_and_an_archive_is_taken(visit, tenant, folders, tmp_path):
    folder = tmp_path / "merged"
    folder.mkdir()
    for name in ("model.safetensors", "config.json"):
        (folder / name).write_text("{}")
    console = visit("adapters", tenant.key)
    console.page.locator("input[webkitdirectory]").set_input_files(folder)
    expect(console.page.locator(".chosen")).to_contain_text("only the file names")
    console.button("Upload").click()
    expect(console.alert).to_contain_text("belongs to a full or merged model, not an adapter")

    console.drop(shutil.make_archive(str(tmp_path / "tagger"), "gztar", folders["entities"]))
    expect(console.field("Name")).to_have_value("tagger")
    console.button("Upload").click()
    expect(console.link("tagger@1")).to_be_visible()
    assert traffic_of(tenant, "tagger") == {"1": 100}


def test_a_canary_from_upload_to_rollback_and_deletion(visit, tenant, folders):
    tenant.upload("intent", "bert", folders["intent"])
    console = visit("adapters/intent", tenant.key)
    page = console.page
    page.locator("input[multiple]").set_input_files(list(folders["retrained"].iterdir()))
    console.field("Traffic it takes").select_option("None for now")
    console.button("Upload").click()
    expect(page.locator(".versions .badge")).to_have_text(["No traffic", "100% of traffic"])

    console.field("Traffic of intent@2").press("PageUp")
    expect(console.field("Percent for intent@1")).to_have_value("90")
    console.button("Apply").click()
    expect(page.locator(".versions .badge")).to_have_text(["10% of traffic", "90% of traffic"])
    assert traffic_of(tenant) == {"1": 90, "2": 10}

    console.follow("Compare with @1", "Classify text")
    expect(console.run().locator("h2")).to_have_text(["intent@1", "intent@2"])
    page.go_back()

    console.button("Roll back to @1 100%").click()
    expect(page.locator(".history li").first).to_contain_text("Rolled back @1 100%")
    assert traffic_of(tenant) == {"1": 100}

    with page.expect_download() as download:
        console.button("Download intent@2").click()
    assert "adapter_model.safetensors" in zipfile.ZipFile(download.value.path()).namelist()

    page.once("dialog", lambda dialog: dialog.dismiss())
    console.button("Delete this adapter").click()
    page.once("dialog", lambda dialog: dialog.accept())
    console.button("Delete intent@2").click()
    expect(page.locator(".versions h3")).to_have_text(["intent@1"])
    page.once("dialog", lambda dialog: dialog.accept())
    console.button("Delete this adapter").click()
    expect(page.get_by_text("You have no adapters yet.")).to_be_visible()


def test_three_versions_share_traffic_and_anothers_change_is_not_overwritten(visit, tenant, folders):
    for name in ("intent", "retrained", "unlabelled"):
        tenant.upload("intent", "bert", folders[name], activate=name == "intent")
    console = visit("adapters/intent", tenant.key)

    def share_out():
        console.field("Percent for intent@2").fill("30")
        console.field("Percent for intent@3").fill("20")
        console.button("Apply").click()

    tenant.http.put("/v1/adapters/intent/traffic", json={"weights": {1: 99, 3: 1}}).raise_for_status()
    share_out()
    expect(console.alert).to_contain_text("Someone else changed this adapter")
    expect(console.field("Percent for intent@1")).to_have_value("99")
    assert traffic_of(tenant) == {"1": 99, "3": 1}

    share_out()
    expect(console.page.get_by_text("Traffic is now")).to_be_visible()
    assert traffic_of(tenant) == {"1": 50, "2": 30, "3": 20}


def test_a_folder_that_holds_a_zip_is_uploaded_and_the_form_is_cleared(visit, tenant, folders, tmp_path):
    folder = tmp_path / "download"
    shutil.make_archive(str(folder / "model"), "zip", folders["unlabelled"])
    (folder / ".DS_Store").write_bytes(b"\0")
    console = visit("adapters", tenant.key)
    console.page.locator("input[webkitdirectory]").set_input_files(folder)
    console.field("Name").fill("intent")
    console.field("Traffic it takes").select_option("All")
    console.page.get_by_text("Task and label names").click()
    console.field("Task").select_option("text-classification")
    console.field("Labels, one a line").fill("\n".join(LABELS))
    console.button("Upload").click()
    expect(console.link("intent@1")).to_be_visible()
    for label in ("Name", "Traffic it takes", "Task", "Labels, one a line"):
        expect(console.field(label)).to_have_value("")
    console.field("Name").fill("other")
    console.button("Upload").click()
    expect(console.alert).to_have_text("Drop or choose the adapter's files first.")


def test_an_upload_from_a_page_that_is_out_of_date_is_refused(visit, tenant, folders):
    console = visit("adapters", tenant.key)
    tenant.upload("intent", "bert", folders["intent"])
    tenant.upload("intent", "bert", folders["retrained"])

    def upload():
        console.page.locator("input[multiple]").set_input_files(list(folders["entailment"].iterdir()))
        console.button("Upload").click()

    console.field("Name").fill("intent")
    upload()
    expect(console.alert).to_contain_text("Someone else changed this adapter")
    console.follow("intent")
    set_traffic(tenant, {1: 100})
    upload()
    expect(console.alert).to_contain_text("Someone else changed this adapter")
    expect(console.page.locator(".versions .badge")).to_have_text(["No traffic", "100% of traffic"])
    assert traffic_of(tenant) == {"1": 100}

    console.fail_reads("/history")
    console.button("Upload").click()
    outcome = console.field("Upload").locator(".outcome")
    expect(outcome).to_contain_text("intent@3 is uploaded. Traffic is now @3 100%.")
    expect(outcome).to_contain_text("could not be refreshed")
    expect(console.alert).to_have_count(0)


def test_an_uploads_result_is_shown_after_leaving_its_view(visit, tenant, tmp_path):
    (tmp_path / "model.safetensors").write_text("{}")
    (tmp_path / "config.json").write_text("{}")
    held = []
    console = visit("adapters", tenant.key)
    console.page.route("**/versions?*", lambda route: held.append(route))
    console.page.locator("input[webkitdirectory]").set_input_files(tmp_path)
    console.field("Name").fill("merged")
    console.button("Upload").click()
    console.follow("Key")
    held[0].continue_()
    expect(console.field("Results")).to_contain_text("merged was not uploaded.")
    expect(console.alert).to_contain_text("belongs to a full or merged model")
    console.button("Dismiss").click()
    expect(console.alert).to_have_count(0)


def test_another_base_is_allowed_for_one_upload_only(visit, tenant, folders):
    queries = []

    def record(route):
        queries.append(route.request.url.split("?")[1])
        route.continue_()

    console = visit("adapters", tenant.key)
    console.page.route("**/versions?*", record)
    console.page.get_by_label("allow_other_base").check()
    for outcome in ("is uploaded", "already has this content"):
        console.page.locator("input[webkitdirectory]").set_input_files(folders["intent"])
        console.button("Upload").click()
        expect(console.page.locator(".outcome")).to_contain_text(outcome)
    assert queries == ["base=bert&allow_other_base=true", "base=bert"]


def test_a_version_that_is_not_ready_says_so_wherever_it_is_listed(visit, stocked):
    def lose_the_second_version(route):
        body = route.fetch().json()
        for adapter in body.get("items", [body]):
            for version in adapter["versions"]:
                version["state"] = "missing" if version["version"] == 2 else "ready"
        route.fulfill(json=body)

    console = visit("key", stocked.key)
    page = console.page
    page.route(re.compile(r"/v1/adapters(/intent|\?.*)$"), lose_the_second_version)
    console.follow("Adapters")
    expect(page.locator(".trouble")).to_have_text(["@2 is missing"])
    console.follow("intent")
    expect(page.locator(".trouble")).to_have_text(["@2 is missing"])
    expect(page.locator(".versions > li").first).to_contain_text("lost this version's files")
    console.follow("Compare with @1", "Classify text")
    expect(console.field("Compare with").locator("option:checked")).to_have_text("intent@2 (missing)")


def test_a_blend_is_made_and_shows_its_sources(visit, tenant, folders):
    tenant.upload("intent", "bert", folders["intent"])
    tenant.upload("intent", "bert", folders["retrained"])
    console = visit("adapters", tenant.key)
    console.field("Name of the blend").fill("mix")
    console.field("Source 1").select_option("intent@1")
    console.button("Add a source").click()
    for version, reason in [(1, "intent@1 is chosen twice"), (2, "have different classifiers")]:
        console.field("Source 3").select_option(f"intent@{version}")
        console.button("Blend").click()
        expect(console.alert).to_contain_text(reason)

    console.field("Source 3").select_option("")
    console.field("Weight 1").fill("-0.25")
    console.field("Traffic the blend takes").select_option("false")
    console.button("Blend").click()
    expect(console.field("Notices")).to_contain_text("What intent@1 saved whole is kept")
    console.follow("mix@1", "mix")
    expect(console.page.locator(".versions")).to_contain_text("A blend of intent@1 \u00d7 -0.25")
    expect(console.page.locator(".history")).to_contain_text("Blended version 1 from intent@1")
    assert traffic_of(tenant, "mix") == {}
