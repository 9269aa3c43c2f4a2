from tools import operator_table


def test_the_page_of_operators_is_current():
    page = operator_table.PAGE.read_text(encoding="utf-8")
    assert page == operator_table.page(), "run `python -m tools.operator_table`"
