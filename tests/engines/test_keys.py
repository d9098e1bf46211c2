"""Objects of common libraries in calls with a key."""

from tests.keyed_values import assert_equal_until_changed

PROGRAM = """
import os, typing
import attrs, numpy as np, pandas as pd, pydantic
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import SVC

class Inner(pydantic.BaseModel):
    size: int = pydantic.Field(N, gt=0)
    tags: set[str] = {"a", "b", "c"}

class Outer(pydantic.BaseModel):
    inner: Inner | None = None

class Checked(pydantic.BaseModel):
    mode: typing.Literal["x", "y"] = "x"
    @pydantic.field_validator("mode")
    @classmethod
    def check(cls, mode): return mode * N

@attrs.frozen
class Frozen:
    size: int = N

@pydantic.validate_call
def validated(size: int): return size + N

x, y = np.random.RandomState(N).rand(40, 3), np.arange(40) % 2
grouped = pd.DataFrame({"a": [N, 2], "b": [3, 4]})
if os.environ["PYTHONHASHSEED"] == "2":  # the same frame, held in two blocks
    grouped["b"] = grouped.pop("b")
values = dict(
    nested=Outer(), checked=Checked(), frozen=Frozen(), validated=validated, grouped=grouped,
    frame=pd.DataFrame({"s": ["x", "y" * N], "c": pd.Categorical("u v".split()), "n": [1, None]}),
    labels=pd.DataFrame(np.eye(2), index=[0, N]),
    series=pd.Series([N], index=["a"]),
    forest=RandomForestClassifier(3, random_state=0).fit(x, y),
    pipeline=make_pipeline(FunctionTransformer(lambda x: x + N), SVC()),
)
"""


def test_they_count_by_their_contents():
    assert_equal_until_changed(PROGRAM)
