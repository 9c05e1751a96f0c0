import numpy as np
import pytest

from slidefree import InputError
from slidefree.analysis.folds import make_folds
from slidefree.data.labels import read_labels


def sheet(tmp_path, text, names):
    (tmp_path / "labels.csv").write_text(text, "utf-8")
    return read_labels(tmp_path / "labels.csv", names)


def test_ids_stay_text_and_match_with_or_without_extension(tmp_path):
    names = ["007", "7", "1e3", "NA", "a.1", "B", "c", "=d"]
    text = (
        "\ufeffSlide ID;Diagnosis;Case_ID\r\n007;Tumour;P1\r\n7.svs;tumour ;p1\r\n1e3.h5;none;2\r\nNA;none;2.0\r\n"
        "a.1.ome.tif;none;3\r\nC:\\scans\\b.TIF;none;4\r\nc;N/A;\r\n'=d;none;5\r\n1000;none;6\r\n"
    )

    read = sheet(tmp_path, text, names)

    assert [read.slides[name].label for name in names] == ["tumour"] * 2 + ["none"] * 4 + ["", "none"]
    assert [read.slides[name].patient for name in names[:4]] == ["p1", "p1", "2", "2"]
    assert read.unmatched == {10: "1000"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,x,1,train b,y,1,test", "line 3: 1 is in test here and in train at .*line 2"),
        ("a,x,1, b,x,1, c,y,2, d,y,3,", "line 2, 3: class 'x' has one patient"),
        ("a,x,1, b,x,,", "line 3: has no patient"),
        ("a,x,1, a.svs,y,1,", "line 3: lists a again"),
        ("a,x,1, b,x,2, e,y,3,", "two classes. Rows such as 'e' match no slide"),
        ("a,x,1,train b,x,2,train c,y,3,train d,y,4,train", "every slide is in train"),
        ("a,x,1,train b,x,2,train c,y,3,test d,y,4,test", "no slide of class 'y' is in train"),
    ],
)
def test_a_sheet_that_would_mislead_is_refused_with_its_rows(tmp_path, rows, message):
    def plan():
        read = sheet(tmp_path, "\n".join(["slide,label,patient,split", *rows.split()]), "abcd")
        make_folds(read, list(read.slides), 5, 0)

    with pytest.raises(InputError, match=message):
        plan()


@pytest.mark.parametrize("seed", range(20))
def test_folds_test_each_patient_once_and_never_train_on_them(tmp_path, seed):
    rng = np.random.default_rng(seed)
    patients = rng.integers(rng.integers(8, 30), size=40)
    labels = np.where(rng.random(40) < 0.1, rng.integers(2, size=40), patients % 2)  # Some patients have both.
    names = [f"s{i}" for i in range(40)]
    text = "\n".join(["slide,label,patient", *map("{},{},{}".format, names, labels, patients)])

    folds = make_folds(sheet(tmp_path, text, names), names, 5, seed)

    assert sorted(int(patient) for fold in folds for patient in fold.test) == sorted(set(patients))
    for fold in folds:
        assert not fold.train & fold.test
        assert {label for label, patient in zip(labels, patients, strict=True) if str(patient) in fold.train} == {0, 1}
