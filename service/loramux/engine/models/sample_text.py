"""Ordinary text of several kinds. One pass over it shows which of a layer's input columns are large."""

SAMPLE_TEXT = (
    "The ferry left Lisbon at 7:45 on Tuesday, and by noon the rain had stopped. Why was my payment declined? "
    "I ordered a new lamp two weeks ago, but it still hasn't arrived!\n\n"
    "Plants turn light, water and carbon dioxide into sugar; about 3% of the energy is kept. In 1998 the "
    'United Nations reported that prices rose from $12.50 to $19. "That is wonderful," she said.\n'
    "def mean(values):\n    return sum(values) / len(values)\n"
    "Das Wetter ist heute schön. Où est la gare ? Please explain how a bicycle works, step by step."
)
