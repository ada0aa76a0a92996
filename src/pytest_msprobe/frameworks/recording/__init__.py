"""The part of recording that is the same in every framework. It decides the names in a golden.

An adapter's ``capture`` package subclasses five classes, and adds how its framework is intercepted and read:

- ``recorder.BaseRecorder`` is what a check starts, stops and finishes.
- ``op_recorder.BaseOpRecorder`` names and filters ops, and adds them to the trace.
- ``modules.BaseModuleTree`` gives modules their paths, and records their boundaries and state.
- ``results.BaseResults`` records what a model, a method or a compared function returns.
- ``side_outputs.BaseSideOutputs`` records the other tensors that a step has written.
"""
