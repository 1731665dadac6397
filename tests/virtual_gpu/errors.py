"""What the virtual GPU raises. None is a KernelError, so halfstep cannot answer one by falling back to torch."""


class KernelFault(Exception):
    """A kernel or its launch did something that is an error on a real GPU."""


class UnknownInstruction(Exception):
    """The interpreter has to be taught an opcode, a modifier or an operand."""


class NeedsRealGpu(Exception):
    """The program asked for something that the virtual GPU cannot imitate."""
