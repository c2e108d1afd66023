"""Whether the units that were found matter more than others."""

from lesion.ui import frame
from lesion.ui.panels import habits, live, sections, set_test, steering

with frame.study("Test", last=set_test.of_view) as results:
    sections.draw(
        results,
        steering.REPLIES,
        after={"roles": live.role_buttons, "circuit": live.smallest_set_button, "rates": habits.side_by_side},
    )
