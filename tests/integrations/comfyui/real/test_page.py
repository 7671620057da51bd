"""The nodes, the report and the switch in a real browser."""

import shutil

import pytest

from amdtune.integrations.comfyui import install
from amdtune.integrations.comfyui.server import SETTING
from tests.integrations.comfyui.real.comfy_server import PATIENCE, needs_comfyui, until, workflow

pytestmark = [needs_comfyui, pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")]


@pytest.fixture
def page(server):
    from playwright.sync_api import sync_playwright

    server.fetch("/settings", {"Comfy.TutorialCompleted": True})
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1400, "height": 800})
        page.set_default_timeout(PATIENCE * 200)
        page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        page.goto(server.url)
        page.wait_for_selector("#amdtune-progress", state="attached")
        page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow")  # or it would replace ours
        yield page
        browser.close()


def test_the_example_opens_and_its_report_follows_the_tuning(server, page):
    example = server.fetch(f"/api/workflow_templates/{install.NAME}/tuned_text_to_image.json")
    page.evaluate("example => window.app.loadGraphData(example)", example)
    prompt = page.evaluate("async () => (await window.app.graphToPrompt()).output")
    assert prompt["5"]["inputs"] == {"vae": ["1", 2], "when": "between prompts", "channels_last": True}
    assert prompt["10"]["inputs"] == {"after": ["8", 0]}

    server.look(hold=True)
    server.images(workflow(tuned=True, size=16))
    page.locator("#amdtune-progress", has_text="left to tune").wait_for()
    page.locator(".amdtune-report", has_text="Calls left to tune").wait_for()
    server.look(hold=False)
    page.locator("#amdtune-progress", has_text="amdtune: tuned").wait_for()
    page.locator(".amdtune-report", has_text="Nothing is left to tune").wait_for()
    assert "left to tune" not in page.evaluate("JSON.stringify(window.app.graph.serialize())")


def test_the_switch_is_in_the_settings(server, page):
    page.evaluate("void window.app.extensionManager.command.execute('Comfy.ShowSettingsDialog')")
    page.get_by_role("dialog").get_by_text("amdtune", exact=True).click()
    try:
        page.get_by_role("dialog").get_by_role("switch").click()
        until(lambda: page.wait_for_timeout(50) or server.fetch(f"/settings/{SETTING}") is True)
    finally:
        server.fetch(f"/settings/{SETTING}", False)
