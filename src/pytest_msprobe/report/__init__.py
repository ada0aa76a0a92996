"""The report of a check, and the ways to show it.

``model.Report`` holds a verdict and its setting. ``reasons`` has the sentences for the judge's codes, and
``table`` the columns for each tensor. ``terminal`` prints a failure, and ``no_verdict`` a check that could
not decide. ``markdown`` and ``page`` (HTML) work from ``Report.to_dict()``. ``wording`` has what they
share.
"""
