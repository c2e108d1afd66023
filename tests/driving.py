"""Using the app without a browser."""

import re

from streamlit.testing.v1 import AppTest

from lesion.core.runs.store import PACKAGE
from lesion.ui.state import resources


def opened(page, **query):
    app = AppTest.from_file(str(PACKAGE / "app.py"), default_timeout=120)
    if page != "app":
        app.switch_page(f"pages/{page}.py")
    app.query_params.update({key: str(value) for key, value in query.items()})
    return sound(app.run())


def sound(app):
    assert not app.exception, app.exception[0].value + "\n".join(app.exception[0].stack_trace)
    return app


def markup(app):
    return "\n".join(element.proto.body for element in app.get("html"))


def shown(app):
    """The page's HTML, without the tooltips that cut its sentences up."""
    return re.sub("</?abbr[^>]*>", "", markup(app))


def errors(app):
    return " ".join(error.value for error in app.error).replace("\\", "")


def press(app, label):
    return sound(next(button for button in app.button if button.label.startswith(label)).click().run())


def settle(app):
    """Run again until nothing is at work behind the page."""
    while True:
        jobs = [
            job
            for job in (*resources.jobs().values(), *app.session_state["lesion"].work.values())
            if job.active
        ]
        assert all(job.finished.wait(180) for job in jobs)
        sound(app.run())
        if not jobs and not app.session_state["lesion"].probes:
            return app


def field(widgets, label):
    return next(widget for widget in widgets if widget.label == label)


def captions(app):
    return " ".join(caption.value for caption in app.caption).replace("\\", "")


def enter(app, widgets, label, value):
    """Give a value to the widget of this kind and label, and wait for all that follows."""
    return settle(field(getattr(app, widgets), label).set_value(value).run())


def send(app, event):
    """Apply an event whose control AppTest cannot use, such as a chart or an upload."""
    app.session_state["lesion"].send(event)
    return settle(app.run())


def query(app):
    return {key: value if isinstance(value, str) else value[0] for key, value in app.query_params.items()}


def go(app, page):
    return settle(app.switch_page(f"pages/{page}.py").run())


def numbers(app, row):
    """The panel's intact and changed percentages, in the row `preview` or `accuracy`."""
    cells = re.search(f'id="live-{row}".*?</tr>', markup(app))[0]
    return [float(value) for value in re.findall(r'"big">(?:&lt;)?([\d.]+)%', cells)[:2]]


def every_word(app):
    """All that a page says: its text, its alerts, and its controls with their help."""
    said = [
        re.sub(r"(?s)<style>.*?</style>|<[^>]*>", " ", markup(app)),
        *re.findall('title="([^"]*)"', markup(app)),
    ]
    for element in (*app.main, *app.sidebar):
        for part in ("body", "label", "help", "placeholder"):
            if element.type != "html" and isinstance(text := getattr(element.proto, part, None), str):
                said.append(text.replace("\\", ""))
    return "\n".join(said)
