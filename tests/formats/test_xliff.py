import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from lxml import etree

from hf_lowres import UserError
from hf_lowres.corpus.readers import Request
from hf_lowres.corpus.readers.xliff import read_xliff
from hf_lowres.formats.xliff_inline import InlineContent
from hf_lowres.text.languages import Direction

from fixtures import tables
from fixtures.tables import format_xliff1, format_xliff2


def make_unit(unit_id, source, rest="", attributes=""):
    return f'<trans-unit id="{unit_id}"{attributes}><source>{source}</source>{rest}</trans-unit>'


def make_segments(*texts):
    return " ".join(f'<mrk mtype="seg" mid="{mid}">{text}</mrk>' for mid, text in enumerate(texts, 1))


def make_version2(*units):
    body = "".join(f'<unit id="{unit_id}">{content}</unit>' for unit_id, content in units)
    return format_xliff2("").replace('<unit id="u"></unit>', body)


def list_targets(text):
    return re.findall(r"<target[^>]*(?<!/)>(.*?)</target>", text, re.DOTALL)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('a <g id="7">b <x id="8"/></g>', "a <g1>b <x2/></g1>"),
        ('<bpt id="1">&lt;b&gt;</bpt>a<ept id="1">&lt;/b&gt;</ept>', "<g1>a</g1>"),
        ('<bx id="1" rid="r"/>a<ex id="2" rid="r"/>', "<g1>a</g1>"),
        ('<sc id="1"/>a<sc id="2"/>b<ec startRef="1"/>c<ec startRef="2"/>', "<x1/>a<g2>b<x3/>c</g2>"),
        ('<x id="START_BOLD_TEXT"/>a<x id="CLOSE_BOLD_TEXT"/>', "<g1>a</g1>"),
        ('a <mrk mtype="protected">b <g id="1">c</g></mrk>', "a <x1/>"),
        ('a <sm id="m" translate="no"/>b <pc id="1">c</pc><em startRef="m"/> d', "a <x1/> d"),
        ('&lt;x1/&gt; <x id="1"/>', "<x1/> <x2/>"),
    ],
)
def test_inline_content_encodes_codes(source, expected):
    assert InlineContent(etree.fromstring(f"<source>{source}</source>"), Path("a"), True, set()).text == expected


LEAVES = ["word", " ", "&lt;g1&gt;", '<x id="1"/>', '<bx id="2"/>', '<ex id="2"/>', "<!-- c -->", '<ph id="3">%s</ph>']
LEAVES += ['<sm id="m" translate="no"/>', '<em startRef="m"/>']
WRAPPERS = ['<g id="4">{}</g>', '<mrk translate="no">{}</mrk>', '<mrk translate="yes">{}</mrk>', "{}"]
CONTENTS = st.recursive(
    st.sampled_from(LEAVES),
    lambda children: st.builds(str.format, st.sampled_from(WRAPPERS), st.lists(children, min_size=1).map("".join)),
    max_leaves=12,
)


@given(CONTENTS)
def test_inline_content_round_trips(source):
    element = etree.fromstring(f"<content>{source}</content>")
    content = InlineContent(element, Path("a"), True, set())
    assert etree.tostring(content.build_element(content.text)) == etree.tostring(element)


def test_target_follows_reordered_codes(translate, make_translator):
    translator = make_translator(lambda text: "<g2>Haus</g2> <x3/> <g1>rot</g1>")
    output = translate(
        "a.xlf", format_xliff1(make_unit(1, '<g id="a">red</g> <g id="b">house</g> <x id="c"/>')), translator
    )
    assert list_targets(output) == ['<g id="b">Haus</g> <x id="c"/> <g id="a">rot</g>']


@pytest.mark.parametrize("translation", ["no codes", "</g1>reversed<g1>"])
def test_unit_stays_untranslated_if_codes_are_invalid(translate, make_translator, translation):
    output = translate(
        "a.xlf", format_xliff1(make_unit(1, '<g id="a">red</g>')), make_translator(lambda text: translation)
    )
    assert list_targets(output) == []
    assert "Check this translation: placeholder" in output


def test_protected_span_crosses_segments(translate):
    segments = '<segment><source>Run <sm id="m" translate="no"/>Big.</source></segment>'
    segments += '<segment><source>Tool<em startRef="m"/> here</source></segment>'
    expected = ['RUN <sm id="m" translate="no"/>Big.', 'Tool<em startRef="m"/> HERE']
    assert list_targets(translate("a.xlf", format_xliff2(segments))) == expected


def test_translatable_span_overrides_its_unit(translate):
    segment = '<segment translate="no"><source>code <mrk id="m" translate="yes">text</mrk></source></segment>'
    assert list_targets(translate("a.xlf", format_xliff2(segment))) == ['code <mrk id="m" translate="yes">TEXT</mrk>']


@pytest.mark.parametrize(
    ("attributes", "target"),
    [
        (' translate="no"', ""),
        (' approved="yes"', ""),
        (' xmlns:mq="MQXliff" mq:locked="locked"', ""),
        (' xmlns:m="urn:phrase" m:locked="true"', ""),
        ("", '<target state="final"/>'),
    ],
)
def test_locked_unit_is_not_filled(translate, attributes, target):
    assert list_targets(translate("a.xlf", format_xliff1(make_unit(1, "text", target, attributes)))) == []


def test_trados_segments_keep_their_states(translate):
    definitions = '<s:seg id="1" locked="true"/><s:seg id="2" conf="ApprovedTranslation"/><s:seg id="3"/>'
    child_elements = f"<seg-source>{make_segments('one', 'two', 'three')}</seg-source>"
    child_elements += (
        f'<target>{make_segments("", "zwei", "")}</target><s:seg-defs xmlns:s="urn:sdl">{definitions}</s:seg-defs>'
    )
    translate("a.sdlxliff", format_xliff1(make_unit(1, "", child_elements)), output="de.sdlxliff")
    assert [segment.text for segment in etree.parse("de.sdlxliff").find(".//{*}target")] == [None, "zwei", "THREE"]
    assert tables.read_pairs("de.sdlxliff") == [("two", "zwei")]


@pytest.mark.parametrize("existing", [make_segments("eins", ""), make_segments("eins")])
def test_missing_segment_is_filled_and_reviewed_one_still_reads(translate, existing):
    child_elements = f"<seg-source>{make_segments('one', 'two')}</seg-source><target>{existing}</target>"
    translate("a.xlf", format_xliff1(make_unit(1, "", child_elements)), output="de.xlf")
    assert "".join(etree.parse("de.xlf").find(".//{*}target").itertext()) == "eins TWO"
    assert tables.read_pairs("de.xlf") == [("one", "eins")]


def test_segmented_unit_gets_segmented_target(translate):
    output = translate(
        "a.xlf", format_xliff1(make_unit(1, "", f"<seg-source>{make_segments('one', 'two')}</seg-source>"))
    )
    assert list_targets(output) == [make_segments("ONE", "TWO")]


def test_indented_source_is_one_sentence(translate, make_translator):
    translator = make_translator()
    translate("a.xlf", format_xliff1(make_unit(1, "\n  Ask\n  Maria\n  Lopez\n")), translator)
    assert translator.segments == ["Ask Maria Lopez"]


def test_repeated_codes_get_unique_ids_in_version_2(translate):
    source = '<ph id="1"/> has {n, plural, one {# cat} other {# cats}}'
    output = translate("a.xlf", format_xliff2(f"<segment><source>{source}</source></segment>"))
    expected = '{n, plural, one {<ph id="1"/> HAS # CAT} other {<ph id="1_copy2" copyOf="1"/> HAS # CATS}}'
    assert list_targets(output) == [expected]


def test_target_language_keeps_region(translate, make_translator):
    content = format_xliff1(make_unit(1, "a"), 'source-language="en"')
    output = translate("a.xlf", content, make_translator(target="pt"), target_language="pt_BR")
    assert 'target-language="pt-BR"' in output


def test_flagged_unit_gets_note(translate, messages):
    output = translate("a.xlf", format_xliff1(make_unit("greeting", "doubtful")))
    assert '</target><note from="hf-lowres">Check this translation: number</note>' in output
    assert "Review unit greeting:" in messages.text


def test_flagged_unit_gets_note_before_segments_in_version_2(translate):
    output = translate("a.xlf", format_xliff2("<segment><source>doubtful</source></segment>"))
    assert '<notes><note category="hf-lowres">Check this translation: number</note></notes><segment' in output


def test_merge_keeps_existing_units_and_adds_new_ones_in_order(translate):
    reviewed = make_unit("b", "open", '<target state="final">öffnen</target><note>checked</note><!-- why -->')
    removed = make_unit("z", "gone", "<target>weg</target>")
    tables.write_file("de.xlf", format_xliff1(reviewed + removed))
    template = make_unit("a", "first") + make_unit("b", "open") + f'<group id="g">{make_unit("c", "next")}</group>'
    output = translate("a.xlf", format_xliff1(template), output="de.xlf")
    assert list_targets(output) == ["FIRST", "öffnen", "NEXT", "weg"]
    assert reviewed in output
    assert '<group id="g"><trans-unit id="c">' in output
    assert translate("a.xlf", format_xliff1(template), output="de.xlf") == output


def test_merge_follows_shifted_ids(translate):
    tables.write_file("de.xlf", format_xliff1(make_unit(1, "cat", "<target>Katze</target>")))
    translate("a.xlf", format_xliff1(make_unit(1, "dog") + make_unit(2, "cat")), output="de.xlf")
    assert [unit.findtext("{*}target") for unit in etree.parse("de.xlf").iter("{*}trans-unit")] == ["DOG", "Katze"]


def test_merge_keeps_translation_of_changed_source(translate):
    tables.write_file("de.xlf", format_xliff1(make_unit(1, "cat", "<target>Katze</target><note>checked</note>")))
    translate("a.xlf", format_xliff1(make_unit(1, "dog")), output="de.xlf")
    unit = etree.parse("de.xlf").find(".//{*}trans-unit")
    assert [unit.findtext(f"{{*}}{name}") for name in ("source", "target", "note")] == ["dog", "DOG", "checked"]
    assert [child.text for child in unit.find("{*}alt-trans")] == ["cat", "Katze"]


def test_merge_matches_resegmented_units_in_version_2(translate):
    segment = "<segment><source>{}</source><target>{}</target></segment>"
    resegmented = segment.format("One. ", "Eins. ") + segment.format("Two.", "Zwei.")
    tables.write_file("de.xlf", make_version2(("a", resegmented), ("b", segment.format("cat", "Katze"))))
    template = make_version2(("a", segment.format("One. Two.", "")), ("b", segment.format("dog", "")))
    output = translate("a.xlf", template, output="de.xlf")
    assert list_targets(output) == ["Eins. ", "Zwei.", "DOG"]
    assert 'Previous translation, of "cat": Katze' in output


def test_merge_adds_new_file(translate):
    tables.write_file(
        "de.xlf", format_xliff1(make_unit(1, "cat", "<target>Katze</target>"), 'original="a" source-language="en"')
    )
    translate("b.xlf", format_xliff1(make_unit(1, "dog"), 'original="b" source-language="en"'), output="de.xlf")
    files = etree.parse("de.xlf").iter("{*}file")
    targets = {file.get("original"): file.findtext("{*}body/{*}trans-unit/{*}target") for file in files}
    assert targets == {"a": "Katze", "b": "DOG"}


@pytest.mark.parametrize(
    ("existing", "cause"),
    [
        ("Dear diary", "not valid XML"),
        ("<html/>", "not an XLIFF file"),
        (format_xliff2(""), "another XLIFF version"),
        (format_xliff1("", 'source-language="en" target-language="fr"'), "into fr"),
        (format_xliff1(make_unit(1, "a", '<target xml:lang="it">b</target>'), 'source-language="en"'), "into it"),
        (
            format_xliff1("").replace("<body>", "<header><internal-file>AA</internal-file></header><body>"),
            "original document",
        ),
    ],
)
def test_merge_refuses_incompatible_output(translate, existing, cause):
    tables.write_file("out.xlf", existing)
    with pytest.raises(UserError, match=cause):
        translate("a.xlf", format_xliff1(make_unit(1, "a"), 'source-language="en"'), output="out.xlf")
    assert Path("out.xlf").read_text(encoding="utf-8") == existing


def test_reader_puts_placeholders_for_values():
    source = 'Move <ph id="a">%s</ph> to <x id="b"/>.<x id="c" ctype="lb"/> <x id="START_LINK"/> Undo'
    target = '<target>Nach <x id="b"/> kommt <ph id="a">%s</ph>.<x id="c" ctype="lb"/> Zurück</target>'
    path = tables.write_file("a.xlf", format_xliff1(make_unit(1, source, target)))
    assert tables.read_pairs(path) == [("Move {0} to {1}. Undo", "Nach {1} kommt {0}. Zurück")]


def test_reader_drops_codes_for_runs_of_data_version_1():
    path = tables.write_file(
        "a.xlf", format_xliff1(make_unit(1, 'Call <x id="a"/> now', '<target><x id="a"/> anrufen</target>'))
    )
    (row,) = read_xliff(Path(path), Request(Direction("en", "de"), data_version=1))
    assert (row.source, row.target) == ("Call now", " anrufen")


def make_segment(source, target=None, state="final"):
    if target is None:
        return f"<segment><source>{source}</source></segment>"
    return f'<segment state="{state}"><source>{source}</source><target>{target}</target></segment>'


@pytest.fixture
def merge(translate):
    def merge_twice(template, existing):
        tables.write_file("de.xlf", existing)
        output = translate("a.xlf", template, output="de.xlf")
        assert translate("a.xlf", template, output="de.xlf") == output
        return output

    return merge_twice


FINAL_TARGET = '<target state="final">Katze</target>'


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ('<target state="new">cat</target>', ["Katze"]),
        ('<target state="needs-review-translation">Kater</target>', ["Katze", "Kater"]),
        ('<target state="final">Kater</target>', ["Kater", "Katze"]),
    ],
)
def test_merge_ranks_targets_and_keeps_superseded_one(merge, target, expected):
    output = merge(format_xliff1(make_unit(1, "cat", FINAL_TARGET)), format_xliff1(make_unit(1, "cat", target)))
    assert list_targets(output) == expected


def test_merge_takes_input_target_for_untranslated_segment(merge):
    first = make_segment("One.", "Eins.")
    output = merge(
        make_version2(("a", first + make_segment("Two.", "Zwei."))), make_version2(("a", first + make_segment("Two.")))
    )
    assert list_targets(output) == ["Eins.", "Zwei."]


def test_merge_prefers_own_target_to_displaced_one(merge):
    output = merge(
        format_xliff1(make_unit(2, "cat", "<target>Kater</target>")), format_xliff1(make_unit(1, "cat", FINAL_TARGET))
    )
    assert list_targets(output) == ["Kater", "Katze"]


def test_merge_marks_displaced_target_for_review(merge):
    output = merge(format_xliff1(make_unit(2, "cat")), format_xliff1(make_unit(1, "cat", FINAL_TARGET)))
    assert make_unit(2, "cat", '<target state="needs-review-translation">Katze</target>') in output


def test_merge_takes_attributes_and_codes_from_input(merge):
    def make_version(name, attributes=""):
        code = f'<x id="1" equiv-text="{name}"/>'
        return make_unit(1, f"Hi {code}", f"<target>Hallo {code}</target>" if name == "old" else "", attributes)

    template = make_version("new", ' maxwidth="9"') + make_unit(2, "Acme", attributes=' translate="no"')
    output = merge(format_xliff1(template), format_xliff1(make_version("old") + make_unit(2, "Acme")))
    assert list_targets(output) == ['Hallo <x id="1" equiv-text="new"/>']
    assert 'maxwidth="9"' in output


def test_merge_takes_original_data_from_input(merge):
    data = '<originalData><data id="d">{}</data></originalData>'
    code = '<ph id="1" dataRef="d"/>'
    existing = make_version2(("a", data.format("%s") + make_segment(f"Hi {code}", f"Hallo {code}")))
    output = merge(make_version2(("a", data.format("%d") + make_segment(f"Hi {code}"))), existing)
    assert data.format("%d") + make_segment(f"Hi {code}", f"Hallo {code}") in output


def test_merge_keeps_unchanged_segments_in_version_2(merge):
    existing = make_version2(("a", make_segment("One.", "Eins.") + make_segment("Two.", "Zwei.")))
    output = merge(make_version2(("a", make_segment("Six.") + make_segment("Two."))), existing)
    assert list_targets(output) == ["SIX.", "Zwei."]
    assert make_segment("Two.", "Zwei.") in output


def test_merge_keeps_unchanged_segments_in_version_1(merge):
    def make_document(*sources, target=""):
        return format_xliff1(
            make_unit(1, " ".join(sources), f"<seg-source>{make_segments(*sources)}</seg-source>{target}")
        )

    existing = make_document("One.", "Two.", target=f'<target state="final">{make_segments("Eins.", "Zwei.")}</target>')
    merge(make_document("Two.", "Six."), existing)
    rows = read_xliff(Path("de.xlf"), Request(Direction("en", "de")))
    assert [(row.target, row.flaw is None) for row in rows] == [("Zwei.", True), ("SIX.", False)]


def test_merge_keeps_input_approval_of_same_target(merge):
    template = make_unit(1, "cat", FINAL_TARGET)
    assert template in merge(format_xliff1(template), format_xliff1(make_unit(1, "cat", "<target>Katze</target>")))
