"""Tables as people and spreadsheets save them."""

import codecs
import math

import numpy as np
import pytest

from torchsparse3d.data import read_points, write_points

POINTS = [[289814.15, -0.5, 1.25], [3.0, 4320978.61, -170.0]]
CLEAN = "x,y,z\n289814.15,-0.5,1.25\n3,4320978.61,-170\n"
BARE = CLEAN.removeprefix("x,y,z\n")
SAME = {
    "clean": CLEAN,
    "no header": BARE,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "aligned tabs": BARE.replace(",", "\t\t"),
    "spaces": CLEAN.replace(",", "   "),
    "commas and spaces": CLEAN.replace(",", " , "),
    "upper case": CLEAN.upper(),
    "units": "X (m),Y (m),Z [m]\n" + BARE,
    "row of units": "x,y,z\nm,m,m\n" + BARE,
    "survey names": "Easting,Northing,Elevation\n" + BARE,
    "commented header": "//X,Y,Z\n" + BARE,
    "title": "Site survey 2024,,\n\n" + CLEAN,
    "title alone": "Scan of the hall\n" + BARE,
    "title with a date": "Survey, 10, 2024\n" + CLEAN,
    "title with a time": "2024-05-01 12:30\n" + BARE,
    "rule under the header": "x y z\n--- --- ---\n" + BARE.replace(",", " "),
    "title of three words": "Point cloud export\n" + BARE.replace(",", " "),
    "labelled header": "# Columns: x, y, z\n" + BARE,
    "comment about the axes": "# Points in x y z format\n" + BARE.replace(",", " "),
    "title about the axes": "Points as X Y Z\n" + BARE,
    "title of a date and a time": "2024-05-01,10.30\n" + BARE,
    "sentence as wide as the table": "# Points in x y z format\n" + BARE.replace("\n", ",7,8,9\n"),
    "sentence wider than the table": "# x y z in metres\n" + BARE.replace("\n", ",7\n"),
    "word before the axes": "Exported X Y Z\n" + BARE,
    "columns of words": BARE.replace("\n", ",oak,tree,north\n"),
    "words in the first row": "289814.15 -0.5 1.25 oak tree n\n3 4320978.61 -170 elm tree 2\n",
    "dates": "x;y;z;day\n289814,15;-0,5;1,25;05.01.2024\n3;4320978,61;-170;06.01.2024\n",
    "single quotes": "'x','y','z'\n" + BARE,
    "comments": "# 1,2,3\n" + BARE + "% end\n",
    "mark": "\ufeff" + BARE,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "empty rows": CLEAN.replace("\n", "\n,,\n \n"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "decimal commas and spaces": BARE.replace(",", " ").replace(".", ","),
    "quoted decimal commas": '"289814,15","-0,5","1,25"\n3,"4320978,61",-170\n',
    "thousands": '"289,814.15",-0.5,1.25\n3,"4,320,978.61",-170\n',
    "thousands by dots": "289.814,15;-0,5;1,25\n3;4.320.978,61;\u2212170\n",
    "reordered": ",z,kind,y,x\n0,1.25,tree,-0.5,289814.15\n1,-170,car,4320978.61,3\n",
    "joined files": CLEAN.replace("25\n", "25\nx,y,z\n"),
    "header of savetxt": "# time px py pz\n0.5 289814.15 -0.5 1.25\n0.7 3 4320978.61 -170\n",
    "height beside altitude": "easting,northing,altitude,height\n" + BARE.replace("\n", ",9\n"),
    "comment under the header": "z,y,x\n# x y z\n1.25,-0.5,289814.15\n-170,4320978.61,3\n",
    "comments after rows": CLEAN.replace("\n", " # a remark, in 2 parts\n"),
    "comment as wide as the table": "# Made by scanner 7\n" + BARE.replace("\n", ",7\n"),
    "title of three numbers": "Survey 12 05 2024\n" + CLEAN.replace(",", " "),
    "comments after words": "x,y,z,kind\n" + BARE.replace("\n", ",oak # tall, old\n"),
    "quotes among spaces": 'kind x y z\n"a b"  289814.15 -0.5  1.25 \n"" 3 4320978.61 -170 \n',
    "row of dashes": "x,y,z\n-,-,-\n" + BARE,
    "one trailing separator": CLEAN.replace("170", "170,"),
    "other separators in a field": "x,y,z,tags\n" + BARE.replace("\n", ",a;b;c\n"),
    "quotes after spaces": "kind, x, y, z\n" + ' "a, b", ' + BARE.replace("\n3", '\n"c", 3'),
    "gap in the first row": "289814.15,-0.5,1.25,\n3,4320978.61,-170,7\n",
    "thousands by spaces": "289 814,15;-0,5;1,25\n3;4\xa0320\xa0978,61;-170\n",
    "names that are numbers": "z,y,x,2019\n1.25,-0.5,289814.15,7\n-170,4320978.61,3,8\n",
    "three names that are numbers": "x,y,z,450,550,650\n" + BARE.replace("\n", ",7,8,9\n"),
    "comment with values": "# scale x y z 0.01 0.01 0.01\n" + BARE,
    "mark in a name of the header": "x,y,z,Tree #,% cover\n" + BARE.replace("\n", ",7,8\n"),
    "names that end in a unit": "easting_m,northing_m,altitude_m,height\n"
    + BARE.replace("\n", ",9\n"),
    "height beside a normal": "x,y,height,normal_z\n" + BARE.replace("\n", ",1\n"),
    "title of a time stamp": "2024-05-01 12:30:00 +0100\n" + BARE.replace(",", " "),
    "comment after a gap": "x,y,z,w\n" + BARE.replace("\n", ",NA # not measured\n"),
    "mark in the first cell": "name|x|y|z\n" + "Lot # A|289814.15|-0.5|1.25\nB|3|4320978.61|-170\n",
    "two scans": "1\n289814.15 -0.5 1.25\n1\n3 4320978.61 -170\n",
}


def read(folder, text, encoding="utf-8", **options):
    (folder / "a.txt").write_bytes(text.encode(encoding))
    return read_points(folder / "a.txt", **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SAME)
def test_gives_the_same_points(tmp_path, name):
    assert read(tmp_path, SAME[name]).xyz.tolist() == POINTS


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_encodings(tmp_path, encoding):
    assert read(tmp_path, "Höhenmodell\n" + CLEAN, encoding).xyz.tolist() == POINTS


def test_letters_of_another_encoding_are_not_lost_in_silence(tmp_path):
    with pytest.warns(UserWarning, match="not UTF-8"):
        assert read(tmp_path, "x,y,z,kind\n1,2,3,Föhre\n", "cp1252").kind == "F\ufffdhre"


def test_fields_may_hold_words_and_gaps(tmp_path):
    cloud = read(tmp_path, "X,Y,Z,Kind,Scan Time\n1,2,3,tree,\n4,5,6,lamp post,7\n")
    assert cloud.kind.tolist() == ["tree", "lamp post"]
    assert math.isnan(cloud.scan_time[0]) and cloud.scan_time[1] == 7


@pytest.mark.parametrize("codes", [["TREE", "101", "WALL"], ["", "", "TREE"], ["car", "none", ""]])
def test_a_column_of_codes_may_hold_numbers_and_gaps(tmp_path, codes):
    cloud = read(tmp_path, "x,y,z,code\n" + "".join(f"1,2,3,{code}\n" for code in codes))
    assert cloud.code.tolist() == codes


@pytest.mark.parametrize(
    "name", ["Pole #1", "Tree #12", "#12", "%5", "Tree # 12", "Tree # A", "a // b"]
)
@pytest.mark.parametrize(
    "layout",
    [
        "name,x,y,z\n{},1.5,2.5,3.5\n",
        'name,x,y,z\n"{}",1.5,2.5,3.5\n',
        'name x y z\n"{}" 1.5 2.5 3.5\n',
        "x;y;z;name\n1,5;2,5;3,5;{}\n",
        "x\ty\tz\tname\n1.5\t2.5\t3.5\t{}\n",
        'x y z name\n1.5 2.5 3.5 "{}" # a remark\n',
    ],
)
def test_a_comment_mark_may_be_part_of_a_name(tmp_path, name, layout):
    cloud = read(tmp_path, layout.format(name))
    assert cloud.xyz.tolist() == [[1.5, 2.5, 3.5]] and cloud["name"].tolist() == [name]


@pytest.mark.parametrize(
    ("text", "message", "points"),
    [
        ("0,1,2\n5,6,7\n", "line 1 may be a point or column numbers", 2),
        ("id,x,y,z\n1,5,6,7\n#2,5,6,7\n", "line 3 may be a point", 1),
        ("id,x,y,z\nP1,5,6,7\n# P2,5,6,7\n", "line 3 may be a point", 1),
        ("# Frame left front top\n0.5 5.5 6.5 7.5\n", "line 1 is taken for a title", 1),
        ("name,x,y,z\na,1,2,3\nb,1,2,3\nTotal,2,4,6\n", "line 4 is taken for a row of totals", 2),
        ("id,x,y,z\nlost,,,\nP2,5,6,7\n", "line 2 holds no numbers", 1),
    ],
)
def test_a_doubtful_line_is_reported(tmp_path, text, message, points):
    with pytest.warns(UserWarning, match=rf"a\.txt: {message}"):
        assert len(read(tmp_path, text)) == points


def test_a_first_row_of_gaps_is_a_point(tmp_path):
    assert read(tmp_path, "x,y,z\nNA,NA,NA\n1,2,3\n").xyz.isnan().sum(1).tolist() == [3, 0]


def test_a_damaged_first_row_is_no_title(tmp_path):
    with pytest.raises(ValueError, match="line 1: 'abc' is not a number"):
        read(tmp_path, "P1,abc,2,3\nP2,1,2,3\n", columns="name,x,y,z")


def test_voxels_with_labels_are_not_taken_for_ids(tmp_path):
    rows = [[x, y, x + y, 7] for y in range(3) for x in range(60)]
    text = "".join(" ".join(map(str, row)) + "\n" for row in rows)
    assert read(tmp_path, text).xyz.tolist() == [row[:3] for row in rows]


def test_odd_rows_far_down_a_table(tmp_path):
    rows = [f"{k}.5,2,3,{k},\n" for k in range(40000)]
    rows[20000], rows[-1] = "# a remark\n\n20000.5,2,3,,TREE\n", "39999.5,NA,3,7,,,\n"
    cloud = read(tmp_path, "x,y,z,w,code\n" + "".join(rows))
    assert cloud.x.tolist() == [k + 0.5 for k in range(40000)] and cloud.y[-1].isnan()
    assert cloud.w.isnan().nonzero().tolist() == [[20000]] and cloud.code[20000] == "TREE"


def test_a_quoted_name_is_no_comment(tmp_path):
    cloud = read(tmp_path, 'name,x,y,z\n"# 1",1.5,2.5,3.5\n7,4.5,5.5,6.5\n')
    assert cloud["name"].tolist() == ["# 1", "7"]


@pytest.mark.parametrize("decimal", ".,")
def test_codes_that_start_as_numbers_keep_their_spelling(tmp_path, decimal):
    codes = ["01.5"] * 17000 + ["T,1"] * 23000
    text = "x;y;z;code\n" + "".join(f"1{decimal}5;2;3;{code}\n" for code in codes)
    assert read(tmp_path, text).code.tolist() == codes


@pytest.mark.parametrize("last", ["1,2,3,", "1,2,3,NA", "1,2,3,4 # a remark"])
def test_one_odd_cell_leaves_the_rest_to_numpy(tmp_path, monkeypatch, last):
    loadtxt, numbers = np.loadtxt, []

    def counting(*arguments, **options):
        table = loadtxt(*arguments, **options)
        numbers.extend(len(table) for name in table.dtype.names if table.dtype[name].kind == "f")
        return table

    monkeypatch.setattr(np, "loadtxt", counting)
    assert len(read(tmp_path, "x,y,z,w\n" + "1,2,3,4\n" * 100_000 + last)) == 100_001
    assert sum(numbers) > 0.9 * 400_000


def test_one_long_note_does_not_pad_the_others(tmp_path):
    notes = ["a"] * 20000 + ["b" * 5000]
    cloud = read(tmp_path, "x,y,z,note\n" + "".join(f"1,2,3,{note}\n" for note in notes))
    assert cloud.note.nbytes < 10**6
    write_points(tmp_path / "b.csv", cloud)
    assert read_points(tmp_path / "b.csv").note.tolist() == notes


def test_a_grid_of_whole_numbers_is_not_taken_for_ids(tmp_path):
    assert read(tmp_path, "1 0 0.5 0.25\n2 0 1.5 0.75\n").xyz.tolist() == [[1, 0, 0.5], [2, 0, 1.5]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,234;5,678;9\n", "line 1.*'1,234'.*decimal="),
        ("1,5;2;3\n1.5;2;3\n", "line 2: '1.5' is not a number with the decimal mark ','"),
        ("x,y,z\n1,5,2,5,3,5\n", "line 2 holds 6 values.*decimal commas"),
        ("1,05,2,50,3,25\n", "both decimals and columns"),
        ("1,5, 2,5, -3,25\n", "both decimals and columns"),
        ("#VALUE!,2,3\n4,5,6\n", "line 1: '#VALUE!' is not a number"),
        ("x,y,z\n#DIV/0!,2,3\n", "line 2: '#DIV/0!' is not a number"),
        ("P1,1.5,2.5,3.5\n", "first column holds words"),
        ("", "empty"),
        ("easting,northing,z,x\n1,2,3,4\n", "easting and northing, but also x or y"),
        ("# x y z\n1 2 3\n# z y x\n4 5 6\n", "columns change order"),
        ("p 1 2 3\nname x y z\nq 4 5 6\n", "first column holds words"),
        ("# time a b c\n0.5 1.5 2.5 3.5\n", "line 1 may be its header.*columns="),
        ("# lat lon alt\n1.5 2.5 3.5\n", "line 1 may be its header"),
        ("# t,u,v,w\n0.5 1.5 2.5 3.5\n", "line 1 may be its header"),
        ("Time lat lon alt\n(s) (deg) (deg) (m)\n0.5 1.5 2.5 3.5\n", "line 1 may be its header"),
        ("x,y,elevation,altitude\n1,2,3,4\n", "'elevation' and 'altitude' could both be z"),
        ("pos_x,pos_y,pos_z,px,py,pz\n1,2,3,4,5,6\n", "could both be x"),
        ("1,289814150,4320978610,170760\n", "first column counts the rows"),
        ("1,1500,2500,300\n2,1400,2100,310\n", "first column counts the rows"),
        ("70 289814150 432097861 170\n9 289814170 432097800 171\n", "first column counts the rows"),
        ("".join(f"{9 - k} {k * k} 5 {k}\n" for k in range(9)), "first column counts the rows"),
        ("".join(f"{k}.0 {k * k}.5 5.5 0.5\n" for k in range(9)), "first column counts the rows"),
        ("ncols 3\nnrows 2\nxllcorner 0\nyllcorner 0\ncellsize 1\n1 2 3\n4 5 6\n", "raster grid"),
        ("north: 2\nsouth: 0\neast: 3\nwest: 0\nrows: 2\ncols: 3\n1 2 3\n4 5 6\n", "raster grid"),
        ("ncols,3\nnrows,2\n1,2,3\n4,5,6\n", "raster grid"),
        ("# N E H\n1.5 2.5 3.5\n", "line 1 may be its header"),
        ("Easting,Northing,RL,Height\n1,2,3,4\n", "'height' and 'rl' could both be z"),
        ("3,6867,35078,45592\n1,14696,13959,382\n7,56,9000,5\n", "first column counts the rows"),
        ("1700000000.1 1.5 2.5 3.5\n1700000000.2 4.5 5.5 6.5\n", "first column may be times"),
        (",0,1,2\n0,607,14981,17407\n1,26047,35816,18923\n", "line 1 may be .* column numbers"),
        ("(1.5, 2.5, 3.5)\n4.5,5.5,6.5\n", "line 1: '.1.5' is not a number"),
        ('kind,x,y,z\n"old\noak",1,2,3\n', "line 2 opens a quote"),
        ("1.5\n1 2 3\n", "line 1 holds 1 values"),
        ('x,y,z,kind\n1,2,3,"oak\n4,5,6,elm\n', "line 2 opens a quote"),
        ('x,y,z,kind\n1,2,3,"\n4,5,6,"\n', "line 2 opens a quote"),
        ("x,y,z,kind\n1,2,3,oak\n4,5,6,elm,old\n", "line 3 holds 5 values"),
        ('x,y,z,kind\n1,2,3,5" pipe\n4,5,6,elm,old\n', "line 3 holds 5 values"),
        ("x;y;z\n" + "1;2;3\n" * 99 + "1,234;5;6\n", "line 101.*'1,234'.*decimal="),
        ("x,y,z\n1_0,2,3\n", "line 2"),
        ("1 2 3\n\n4 5\n", "line 3 holds 2 values.*truncated"),
        ("1 abc 3\n4 5 6\n", "line 1: 'abc' is not a number"),
        ("1 ab cd\n4 5 6\n", "line 1"),
        ("x,y,z\n1,ab,\n4,5,6\n", "line 2"),
        ("x,y,z\n1,,3\n", "line 2: '' is not a number"),
        ("x;y;z\n2.898.141.53;4.320.978.61;1.707.6\n", "line 2"),
        ("x;y;z\n01.05.2024;02.05.2024;03.05.2024\n1;2;3\n", "line 2"),
        ("x,y,z\n1.5m,2.5m,3.5m\n", "line 2: '1.5m' is not a number"),
        ("x,y,z\n1.5\n1,2,3\n", "line 2"),
        ("1.52.5 3.5\n1 2 3\n", "no xyz|line 1"),
        ("-1.5-2.5 3.5\n1 2 3\n", "no xyz|line 1"),
        ("id,x,y,z,intensity\n1,2.5,3.5\n2,4.5,5.5\n", "line 2"),
        ("lat,lon,alt\n1,2,3\n", "no xyz.*lat,lon,alt.*columns="),
        ("1 2\n3 4\n", "no xyz"),
        ("Dear reader\n", "no xyz"),
        ("0,1,2\n" + "1.5,2.5,3.5\n" * 4, "line 1 may be a point or column numbers"),
        ("0\t1\t2\n1.5\t2.5\t3.5\n", "line 1 may be a point or column numbers"),
        ("0;1;2\n1,5;2,5;3,5\n", "line 1 may be a point or column numbers"),
        ("100,1.5,2.5,3.5,TREE\n7,4.5,5.5,6.5,WALL\n", "first column counts the rows"),
        ("1;1,5;2,5;3,5\n2;4,5;5,5;6,5\n", "first column counts the rows"),
        ("x;y;z;day\n1,234;5,678;9;05.01.2024\n", "line 2.*'1,234'.*decimal="),
        ('"x" "y" "z"\n"1" 1.5 2.5 3.5\n', "header on line 1 names 3 columns.*columns="),
        ("x,y,z,w\n1,2,3,4\n1,2,3,about 5\n1,2,3,6\n", "line 3: 'about 5' is not a number"),
        ("Exported X Y Z\n1.5 2.5 3.5 7\n", "line 1.*may be a title or a header.*columns="),
        ("# FIELDS x y z\n1.5 2.5 3.5 7\n", "line 1.*may be a title or a header.*columns="),
        ("1 1.5 2.5 3.5\n2 4 5 6\n3 4.5 5.5 6.5\n", "first column counts the rows"),
        ("1 1.5 2.5 3.5\n2 nan nan nan\n3 4.5 5.5 6.5\n", "first column counts the rows"),
        ("1 1.5 2.5 3.5\n1 2.5 1.5 0.5\n3 4.5 5.5 6.5\n", "first column counts the rows"),
        ("x;y;z;time\n1,234;2,345;3,456;12.30\n", "line 2.*'1,234'.*decimal="),
        ("x;y;z;time\n1.234;2.345;3.456;12,30\n", r"line 2.*'1\.234'.*decimal="),
        ("x,y,z,w\n1,2,3,4\n1,2,3,#DIV/0!\n", "line 3: '#DIV/0!' is not a number"),
        ("".join(f"{k * k} 1.5 2.5 3.5\n" for k in range(9)), "first column counts the rows"),
    ],
)
def test_names_the_cause(tmp_path, text, message):
    with pytest.raises(ValueError, match=rf"a\.txt: .*{message}"):
        read(tmp_path, text)


def test_options_settle_doubt(tmp_path):
    assert read(tmp_path, "1,234;5;6", decimal=",").xyz.tolist() == [[1.234, 5, 6]]
    assert read(tmp_path, "1,234;5;6", decimal=".").xyz.tolist() == [[1234, 5, 6]]
    assert read(tmp_path, "1,5,2,255,0,0", columns=6).xyz.tolist() == [[1, 5, 2]]
    cloud = read(tmp_path, "lat,lon,alt\n1,2,3\n", columns=["y", "x", "z"])
    assert cloud.xyz.tolist() == [[2, 1, 3]]


def test_a_field_may_have_another_decimal_mark(tmp_path):
    cloud = read(tmp_path, "x;y;z;time\n1,234;2,345;3,456;12.30\n", decimal=",")
    assert cloud.xyz.tolist() == [[1.234, 2.345, 3.456]] and cloud.time.tolist() == [12.3]


def test_a_count_of_columns_keeps_the_header(tmp_path):
    assert read(tmp_path, "id,x,y,z\n7,1,2,3\n", columns=4).xyz.tolist() == [[1, 2, 3]]
    with pytest.raises(ValueError, match=r"columns= gives 5.*names 4"):
        read(tmp_path, "id,x,y,z\n7,1,2,3\n", columns=5)


@pytest.mark.parametrize("suffix", [".ply", ".pcd", ".obj", ".off", ".pts"])
@pytest.mark.parametrize("ending", [b"\r\n", b"\r"])
def test_formats_with_a_header_take_any_line_ending(tmp_path, suffix, ending):
    path = tmp_path / f"a{suffix}"
    write_points(path, POINTS, encoding="ascii" if suffix in (".ply", ".pcd") else None)
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", ending))
    assert read_points(path).xyz.tolist() == POINTS
