"""Judge one op on its own inputs. Golden, shadow, compare, fuzz and the repros all use this check.

Start with ``judge.CallJudge``. It reruns the call through ``replay.ReplayableCall``, and then goes from the
cheapest test to the dearest: ``screening``, ``distance.within_rounding``, and ``output.FloatOutput`` with the
answers of ``experiments``.
"""
