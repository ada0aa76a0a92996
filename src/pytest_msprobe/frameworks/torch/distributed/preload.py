"""Import, once before ranks are forked, the modules that each of them would spend seconds importing."""

import importlib

for _name in ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel"):
    importlib.import_module(_name)
