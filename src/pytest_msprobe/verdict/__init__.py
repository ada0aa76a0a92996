"""Align two traces, measure their differences and decide who is to blame."""
