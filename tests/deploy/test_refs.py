import json

from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry_deploy.refs import Fact, Ref, json_text, resolve, url


@settings(derandomize=True, max_examples=100)
@given(st.text() | st.just("<own_address>"))
def test_text_beside_a_reference_stays_text(text):
    value = {text: [text], "id": (text, Ref(Fact.INCARNATION)), "n": Ref(Fact.NODE_INDEX, 8, 1)}
    facts = {Fact.INCARNATION: "ab12", Fact.NODE_INDEX: "2", Fact.OWN_ADDRESS: "x"}
    expected = {text: [text], "id": text + "ab12", "n": 17}
    assert json.loads(resolve(json_text(value), facts)) == expected


def test_an_ipv6_address_is_bracketed_only_in_a_url():
    facts = {Fact.OWN_ADDRESS: "fd00::1"}
    assert resolve(url(Fact.OWN_ADDRESS, 80, "/x"), facts) == "http://[fd00::1]:80/x"
    assert resolve((Ref(Fact.OWN_ADDRESS),), facts) == "fd00::1"
