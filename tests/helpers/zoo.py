"""A small fitted model of every kind, and what each one does with fixed data.

`python tests/zoo.py` writes them to tests/saved/, with their answers. Run it when the format gets a new
version, and keep the older folders: they show that old files still open.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp
from sklearn.base import is_classifier
from sklearn.model_selection import KFold

import fastglm as fg
from fastglm.persistence.container import VERSION

SAVED = Path(__file__).parents[1] / "saved"

# Formulas, because a random generator's numbers may change with NumPy.
T = np.arange(120.0)
X = np.column_stack([np.sin(T**2), 50 + 9 * np.cos(T * 2.3), np.sin(T * 0.7) * (T % 3 == 0)])
FRAME = pd.DataFrame(
    {"a": X[:, 0], "kind": np.array(["p", "q", "r"])[(T**2 % 7 % 3).astype(int)], "b": X[:, 1]}
)
Y = np.exp(X[:, 0] + X[:, 1] / 50 + np.sin(T**3))
LABELS = np.array(["low", "mid", "top"])[np.digitize(Y, [2, 5])]
WORDS = [[{"word": f"w{int(4 * y) % 5}", "size": y / 9} for y in part] for part in Y.reshape(-1, 6)]
TAGS = LABELS.reshape(-1, 6).tolist()


def models():
    seeded = np.random.RandomState(0)
    return {
        "linear": fg.LinearRegression().fit(X, np.c_[Y, -Y]),
        "linear-stream": fg.LinearRegression().partial_fit(FRAME, Y),
        "ridge": fg.Ridge(2.0, penalty_factor={"kind": 3}).fit(FRAME, Y),
        "lasso": fg.Lasso(0.1).fit(X, Y),
        "elastic-net": fg.ElasticNet(0.1).fit(X, Y),
        "bayesian": fg.BayesianRidge().fit(FRAME, Y),
        "logistic": fg.LogisticRegression().fit(X, Y > 3),
        "softmax": fg.LogisticRegression(0, categories=fg.Categories({"kind": "q"})).fit(FRAME, LABELS),
        "one-vs-rest": fg.LogisticRegression(multi_class="ovr", class_weight={"low": 2}).fit(X, LABELS),
        "poisson": fg.PoissonRegressor().fit(FRAME, Y),
        "gamma": fg.GammaRegressor().fit(X, Y),
        "tweedie": fg.TweedieRegressor(1.5).fit(X, Y),
        "negative-binomial": fg.GLM(fg.NegativeBinomial()).fit(X, Y),
        "huber-lp": fg.GLM(fg.Huber(), alpha=0.01, penalty=fg.Lp(0.5)).fit(X, Y),
        "descent": fg.GLM(solver="gd", max_iter=3, tol=None).fit(X, Y),
        "ridge-cv": fg.RidgeCV().fit(X, Y),
        "lasso-cv": fg.LassoCV(alphas=3, cv=KFold(3, shuffle=True, random_state=0)).fit(X, Y),
        "elastic-net-cv": fg.ElasticNetCV(alphas=3, cv=2).fit(X, Y),
        "logistic-cv": fg.LogisticRegressionCV(Cs=2, cv=2).fit(X, LABELS),
        "glm-cv": fg.GLMCV("poisson", alphas=3, cv=2).fit(FRAME, Y),
        "sgd-softmax": fg.SGDClassifier(penalty="l1", random_state=seeded).partial_fit(
            X, LABELS, set(LABELS)
        ),
        "sgd-hinge": fg.SGDClassifier("hinge").partial_fit(FRAME, Y > 3, [False, True]),
        "sgd-regressor": fg.SGDRegressor().partial_fit(sp.csr_array(X), Y),
        "lms": fg.LMS(3).fit(X[:, 0], Y),
        "nlms": fg.NLMS(3).fit(X[:, 0], Y),
        "rls": fg.RLS(3, 0.99).fit(X[:, 0], Y),
        "crf": fg.CRF().fit(WORDS, TAGS),
    }


def data_for(model):
    """An X and a y that the model takes."""
    if isinstance(model, fg.CRF):
        return WORDS, TAGS
    if hasattr(model, "adapt"):
        return X[:, 0], Y
    y = np.c_[Y, -Y] if np.ndim(model.coef_) == 2 else Y
    if is_classifier(model):
        y = Y > 3 if len(model.classes_) == 2 else LABELS
    return FRAME if hasattr(model, "feature_names_in_") else X, y


def answers(model):
    """Its predictions; and for a stream, those after it has learned more, which changes it."""
    table, y = data_for(model)

    def predictions():
        if isinstance(model, fg.CRF):
            return [list(token.values()) for token in model.predict_marginals(table)[0]]
        return getattr(model, "decision_function", model.predict)(table[:6]).tolist()

    found = {"predictions": predictions()}
    if hasattr(model, "classes_"):
        found["labels"] = np.ravel(list(model.predict(table[:6]))).tolist()
    if hasattr(model, "partial_fit"):
        model.partial_fit(table[:50], y[::-1][:50])
        found["after more rows"] = predictions()
    return found


if __name__ == "__main__":
    folder = SAVED / f"format-{VERSION}"
    folder.mkdir(parents=True, exist_ok=True)
    for name, model in models().items():
        model.save(folder / f"{name}.fastglm")
        (folder / f"{name}.json").write_text(json.dumps(answers(model)) + "\n")
