"""A kernel with no bounds check. It is PTX, which the driver compiles: no toolkit is needed."""

import ctypes

PTX = b"""
.version 7.0
.target sm_75
.address_size 64

.visible .entry fill(.param .u64 values)
{
    .reg .b32 %thread;
    .reg .b64 %base, %offset, %address;
    ld.param.u64 %base, [values];
    cvta.to.global.u64 %base, %base;
    mov.u32 %thread, %tid.x;
    mul.wide.u32 %offset, %thread, 4;
    add.s64 %address, %base, %offset;
    st.global.u32 [%address], %thread;
    ret;
}
"""


def fill(tensor, threads):
    """Each thread writes one int32."""
    cuda = ctypes.CDLL("libcuda.so.1")
    module, kernel = ctypes.c_void_p(), ctypes.c_void_p()
    assert cuda.cuModuleLoadData(ctypes.byref(module), PTX) == 0
    assert cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"fill") == 0
    address = ctypes.c_void_p(tensor.data_ptr())
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(address))
    assert cuda.cuLaunchKernel(kernel, 1, 1, 1, threads, 1, 1, 0, None, arguments, None) == 0
