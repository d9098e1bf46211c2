"""A scikit-learn grid search whose fits run as pq's tasks. Run: python search.py"""

import joblib
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.svm import SVC

import pilot.integrations.joblib  # noqa: F401

digits = load_digits(return_X_y=True)
search = GridSearchCV(SVC(), {"C": [0.1, 1], "gamma": [1e-4, 1e-3]}, cv=3)

with joblib.parallel_config(backend="pq", time="5m"):
    search.fit(*digits)
    scores = cross_val_score(search.best_estimator_, *digits)

print(search.best_params_, f"scores {scores.mean():.3f}")
