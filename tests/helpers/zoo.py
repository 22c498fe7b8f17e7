"""A small fitted model of every kind, and what each one does with fixed data.

`PYTHONPATH=tests python -m helpers.zoo` writes them to tests/saved/, with their answers. Run it when the
format gets a new version, and keep the older folders: they show that old files still open.
"""

import json
import pickle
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
BLANKS = FRAME.assign(a=FRAME.a.where(T % 5 > 0))
GROUPS = T % 2
SMOOTHS = "s(a, k=5) + bs(b, df=4) + poly(a, 2):kind + cut(a, 3) + re(kind) + offset(log(a + 2))"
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
        "smooths": fg.GLM("gamma", formula=SMOOTHS, monotone={"b": "increasing"}).fit(FRAME, Y),
        "absorbed": fg.GLM(formula="y ~ cr(b, df=3) + a | kind").fit(FRAME.assign(y=Y)),
        "group-lasso": fg.GLM(
            alpha=0.01, penalty=fg.GroupLasso(), bounds={"a": (0, 1)}, standardize=True
        ).fit(FRAME, Y),
        "blanks": fg.GLM("poisson", missing_numbers="indicator").fit(BLANKS, Y),
        "filled": fg.GLM(formula="exp(a) + b", missing_numbers="indicator").fit(BLANKS, Y),
        "hashed": fg.PoissonRegressor(categories=fg.Categories(hash_bits=3)).fit(FRAME, Y),
        "absent-class": fg.LogisticRegression().fit(X, LABELS, 1.0 * (LABELS != "mid")),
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
        "sgd-grown": fg.SGDRegressor(missing_numbers="indicator")
        .partial_fit(BLANKS[:2], Y[:2])
        .partial_fit(BLANKS, Y),
        "sgd-crossed": fg.SGDRegressor(formula="a:kind + b")
        .partial_fit(FRAME[:2], Y[:2])
        .partial_fit(FRAME, Y),
        "sgd-hashed": fg.SGDClassifier(categories=fg.Categories(hash_bits=12), half_life=50).partial_fit(
            FRAME, Y > 3, [False, True]
        ),
        "lms": fg.LMS(3).fit(X[:, 0], Y),
        "nlms": fg.NLMS(3).fit(X[:, 0], Y),
        "rls": fg.RLS(3, 0.99).fit(X[:, 0], Y),
        "crf": fg.CRF().fit(WORDS, TAGS),
    }


def data_for(model):
    """An X and a y that the model takes."""
    if isinstance(model, fg.CRF):
        return WORDS, TAGS
    if isinstance(model, fg.GroupModels):
        return FRAME, Y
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
        if isinstance(model, fg.GroupModels):
            return model.predict(table[:6], GROUPS[:6]).tolist()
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
    everything = models() | {"groups": fg.fit_groups(fg.GLM("poisson"), FRAME, Y, GROUPS)}
    (folder / "models.pickle").write_bytes(pickle.dumps(everything, 4))
    for name, model in everything.items():
        model.save(folder / f"{name}.fastglm")
        (folder / f"{name}.json").write_text(json.dumps(answers(model)) + "\n")
