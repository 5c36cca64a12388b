from slipwarp.kernels import reusing_buffers
from slipwarp.kernels.buffers import empty


def test_memory_is_reused_only_once_no_view_of_it_is_left():
    with reusing_buffers():
        row = empty(4, 5)[1]
        address, other = row.untyped_storage().data_ptr(), empty(4, 5)
        assert other.data_ptr() != address
        del row
        assert empty(5, 4).data_ptr() == address
