"""Opening a page in Chromium, which must fetch nothing and raise nothing."""


def visit(browser, path, width=1200, **options):
    page = browser.new_page(viewport={"width": width, "height": 800}, **options)
    problems = []
    page.on("pageerror", problems.append)
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or problems.append(r.url))
    page.goto(path.as_uri())
    assert problems == []
    return page


def column(page, index):
    return page.locator(f"#all tbody td:nth-child({index})").all_text_contents()


def cut_off(page):
    """The cells, pictures and commands that reach beyond the screen."""
    return page.evaluate(
        """[...document.querySelectorAll('td, img, svg, pre, .scroll')]
            .filter((e) => e.getBoundingClientRect().right > innerWidth + 1
                || e.scrollWidth > e.clientWidth + 1)
            .map((e) => e.outerHTML.slice(0, 80))"""
    )
