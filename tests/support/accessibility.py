"""Checks a page with axe-core, which comes from npm."""

import asyncio

from tests.support.node.driver import HERE, install


async def serious_faults(page):
    """The rules that the page breaks with a serious or critical impact, each with the elements at fault."""
    await asyncio.to_thread(install)
    if not await page.evaluate("'axe' in window"):
        await page.evaluate((HERE / "node_modules/axe-core/axe.min.js").read_text(encoding="utf-8"))
    # Preloading would fetch the style sheets, which the page's Content Security Policy forbids.
    found = await page.evaluate(
        "axe.run({ preload: false, resultTypes: ['violations'] }).then((r) => r.violations)"
    )
    return {
        rule["id"]: [(node["target"], node["failureSummary"]) for node in rule["nodes"]]
        for rule in found
        if rule["impact"] in ("serious", "critical")
    }
