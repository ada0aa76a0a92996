"""Each check is a short composition of a recorder, the judge, a store and the report."""
