"""Colour tables, spacings and groups from CSV files, as people type them and spreadsheets save them."""

import numpy as np
import pytest
from files import GREY, RGB, STACK, STACK_MASK, palette, picture, save, stack
from workspace import read_json

IDS = GREY % 3
COLOURS = np.array([(0, 0, 0), (255, 0, 0), (0, 0, 255)], np.uint8)
TABLE = "artery,#ff0000\nvein,#0000ff\n"


@pytest.fixture
def coloured(convert, workspace):
    def run(table, label=COLOURS[IDS]):
        save(workspace.directory / "t.csv", table)
        return convert({"a.png": RGB}, {"a.png": label}, "--colours t.csv")

    return run


@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        "\ufeffName;R;G;B\r\nartery;255;0;0\r\n;;;\r\nvein;0;0;255\r\nBackground;0;0;0\r\n",
        "Classes of 2024\n\n# typed\nname, colour\n artery , #FF0000\nvein, #0000ff",
        "#ff0000\tartery\n#0000ff\tvein\n",
        'artery,"255, 0, 0"\nvein,"(0, 0, 255)"\n',
    ],
)
def test_colours_become_ids_in_the_tables_order(coloured, capsys, table):
    dataset = coloured(table)
    assert np.array_equal(picture(dataset / "labelsTr/a.png"), IDS)
    assert read_json(dataset / "dataset.json")["labels"] == {"background": 0, "artery": 1, "vein": 2}
    assert "#ff0000 becomes 1 (artery)" in capsys.readouterr().out


def test_a_palette_counts_by_its_colours(coloured):
    dataset = coloured(TABLE, palette(2 - IDS, COLOURS[::-1].tobytes()))
    assert np.array_equal(picture(dataset / "labelsTr/a.png"), IDS)


def test_strays_are_named_with_their_counts_until_the_table_places_them(coloured, workspace):
    label, expected = COLOURS[IDS], IDS.copy()
    label[0, :3], label[1, 0] = (254, 0, 0), (0, 255, 0)
    with pytest.raises(SystemExit, match=r"#fe0000: 3 pixel\(s\), first in a.png\n  #00ff00: 1 pixel"):
        coloured(TABLE, label)
    assert not list(workspace.raw.iterdir())
    expected[0, :3], expected[1, 0] = 1, 3
    dataset = coloured(f"ignore,#00ff00\n{TABLE}artery,#fe0000", label)
    assert np.array_equal(picture(dataset / "labelsTr/a.png"), expected)
    assert read_json(dataset / "dataset.json")["labels"]["ignore"] == 3


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE + "nerve,#ffff00", "no label has: nerve"),
        (TABLE + "nerve,#ff0000", "to both artery and nerve"),
        ("unlabeled,0,0,0\n" + TABLE, "Name one colour background"),
        ("artery,256,0,0\nvein,0,0,255", "line 1, is not like"),
        (TABLE + "nerve,yellow", "line 3, is not like"),
        ("name,b,g,r\nartery,0,0,255\nvein,255,0,0", "red, green, blue"),
        (TABLE.replace("artery", "artère").encode("cp1252"), "CSV UTF-8"),
        (TABLE.encode("utf-16"), "CSV UTF-8"),
    ],
)
def test_a_bad_colour_table_is_refused(coloured, table, message):
    with pytest.raises(SystemExit, match=message):
        coloured(table)


@pytest.fixture
def spaced(convert, workspace):
    def run(table, options="--spacing t.csv"):
        save(workspace.directory / "t.csv", table)
        names = ("07.tif", "bé.tif")
        return convert(dict.fromkeys(names, STACK), dict.fromkeys(names, STACK_MASK), options)

    return run


@pytest.mark.parametrize(
    ("table", "options"),
    [
        ("case,z,y,x\n07,5,1.5,1\nbé,4,2,2.5\nother,,,\n", "--unit um"),
        ("\ufeffsep=;\r\nCase;X;Y;Z;Unit\r\n07;1;1,5;5;µm\r\n;;;;\r\nbe\u0301;2,5;2;4;microns\r\n", ""),
        (
            "Mice\n\nnote\tFile name\tSpacing Z (µm)\tspacingY_um\tx [nm]\n"
            "\t07.tif\t5\t1.5\t1000\nok\tbé.tif\t4\t2\t2500",
            "",
        ),
        ('image,z,y,x,units,\n"07","5","1,5","1",um,\nbé,0.004,2e-3,0.0025,mm,\n', ""),
    ],
)
def test_each_case_gets_its_rows_spacing(spaced, table, options):
    dataset = spaced(table, f"--spacing t.csv {options}")
    assert stack(dataset / "imagesTr/07_0000.nii.gz")[1] == pytest.approx([5, 1.5, 1])
    assert stack(dataset / "labelsTr/bé.nii.gz")[1] == pytest.approx([4, 2, 2.5])
    assert read_json(dataset / "dataset.json")["unit"] == "um"


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("07,5,1,1\nbé,4,2,2", "names its columns"),
        ("case,z,y,x\n7,5,1,1\nbé,4,2,2", "no row for 07. Its other rows are for 7"),
        ("case,z,y,x\n07,5,1,5,1,5\nbé,4,2,2", "line 2, has more cells"),
        ("case,z,y,x\n07,5,1,1\nbé,4,2,2\n07,6,1,1", "on lines 2 and 4"),
        ("case,z,y,x\n07,5,1,1\nbé,,2,2", "line 3, column z: '' is not a number"),
        ("case,z,y,x\n07,5,1,-1\nbé,4,2,2", "line 2, column x: a spacing is positive"),
        ("case,z,y,x,unit\n07,5,1,1,dpi\nbé,4,2,2,um", "'dpi' is none of the units"),
        ("case,z,y,x,unit\n07,5,1,1,px\nbé,4,2,2,um", "cannot be converted"),
        ("case,z (um),y,x\n07,5,1,1\nbé,4,2,2", "only some axes"),
        ("case,z (inch),y (inch),x (inch)\n07,5,1,1\nbé,4,2,2", "may be no spacing"),
        ("case,size_z,size_y,size_x\n07,3,12,16\nbé,3,12,16", "'size_z' may be no spacing"),
        ("case,y,x\n07,1,1\nbé,2,2", "its spacing is Z Y X"),
        ("case,size x,spacing x,y,z\n07,9,1,1,1\nbé,9,2,2,2", "several columns for x"),
    ],
)
def test_a_bad_table_of_spacings_is_refused(spaced, table, message):
    with pytest.raises(SystemExit, match=message):
        spaced(table)


def test_one_table_may_hold_spacings_and_groups(spaced):
    dataset = spaced(
        "case,group,z,y,x\n07,mouse 1,5,1,1\nbé,Mouse\xa01,4,2,2", "--spacing t.csv --groups t.csv"
    )
    assert read_json(dataset / "groups.json") == {"07": "mouse 1", "bé": "mouse 1"}
    assert not (dataset / "splits_final.json").exists()


def test_a_merged_cell_parts_no_group(spaced):
    with pytest.raises(SystemExit, match="line 3, column group is empty"):
        spaced("case,group\n07,mouse 1\nbé,", "--unit px --groups t.csv")
