import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import rnnlm
from tests.serving import serving
from tests.support import random_checkpoint, saved

BROWSER = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("chrome")
MARKUP = "<img src=x onerror=\"document.title='run'\">"


@pytest.mark.skipif(not (BROWSER or os.environ.get("CI")), reason="needs Chromium on the PATH")
def test_the_page_streams_text_as_text(tmp_path):
    name = saved(random_checkpoint(tokens=[MARKUP, "<b>", "\n", "é", "&amp;"]), tmp_path / "model")
    token = "0123456789abcdef"
    with serving(name, "--token", token) as server, sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=BROWSER, args=flags).new_page()
        hosts, problems = set(), []
        page.on("request", lambda request: hosts.add(request.url.split("/")[2].split("@")[-1]))
        page.on("pageerror", lambda error: problems.append(error))
        page.goto(f"http://me:{token}@127.0.0.1:{server.port}/")
        write, stop = (page.get_by_role("button", name=label) for label in ("Write", "Stop"))

        page.get_by_label("Prompt").fill(MARKUP)
        page.get_by_label("Temperature").fill("0")
        page.get_by_label("Length").fill("40")
        write.click()
        wanted = MARKUP + rnnlm.load(name).generate(MARKUP, temperature=0, length=40)
        expect(page.locator("pre")).to_have_js_property("textContent", wanted)

        page.get_by_label("Temperature").fill("5")
        page.get_by_label("Length").fill("100000")
        # Stops at the first piece, which shows that pieces come one by one.
        page.evaluate("""new MutationObserver(() => text.firstChild && document.getElementById("stop").click())
            .observe(text, {childList: true})""")  # noqa: E501
        write.click()
        expect(page.locator("#text")).to_contain_text("<b>")
        expect(stop).to_be_disabled()
        assert page.locator("#text").text_content().count("<b>") < 10_000
        assert (page.locator("pre *").count(), page.title()) == (2, "rnnlm")

        page.get_by_label("Prompt").fill("§")
        write.click()
        expect(page.get_by_role("alert")).to_contain_text("SECTION SIGN")
        assert (hosts, problems) == ({f"127.0.0.1:{server.port}"}, [])
