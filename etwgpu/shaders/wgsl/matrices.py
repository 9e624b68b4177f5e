"""Subgroup matrices. Their elements cannot be reached, so all data passes through workgroup memory."""

from typing import Literal, TypeAlias

from etwgpu.ir.dtype import DType
from etwgpu.plan.target import MatrixShape
from etwgpu.shaders.wgsl.function import Code
from etwgpu.shaders.wgsl.routine import SHADER_F16, SUBGROUP_MATRIX, SUBGROUPS

# The factor of a product: `m` by `k`, or `k` by `n`.
Side: TypeAlias = Literal["left", "right"]

DTYPES = {"f16": DType.float16, "f32": DType.float32, "i8": DType.int8, "i32": DType.int32}


class Matrices:
    """Products of one shape, and `vectors` times 16 bytes of workgroup memory for their factors and sums.

    The statements may use `subgroup`. A workgroup of `count * shape.lanes` threads has at least `count`
    subgroups, and more where the device chose smaller ones. Those repeat the work of the first `count`.
    """

    def __init__(self, code: Code, shape: MatrixShape, vectors: int) -> None:
        self.code = code
        self.shape = shape
        # A matrix starts at an element of the array, so an element may be no longer than a matrix's row.
        self.element_bytes = min(16, shape.k * DTYPES[shape.terms].itemsize)
        self._per_vector = 16 // self.element_bytes
        element = "vec4u" if self._per_vector == 1 else "vec2u"
        self._array = code.module.workgroup_array(
            "stage", element, self.element_bytes, vectors * self._per_vector
        )
        code.module.features |= {SUBGROUPS, SUBGROUP_MATRIX}
        if shape.terms == "f16":
            code.module.features.add(SHADER_F16)

    @property
    def zero(self) -> str:
        """Sums, before any product."""
        return f"{self._sums_type}()"

    def read(self, vector: str) -> str:
        """The vec4u with this number."""
        if self._per_vector == 1:
            return f"{self._array}[{vector}]"
        return f"vec4u({self._array}[({vector}) * 2], {self._array}[({vector}) * 2 + 1])"

    def write(self, vector: str, value: str) -> None:
        if self._per_vector == 1:
            self.code.line(f"{self._array}[{vector}] = {value};")
            return
        self.code.line(f"{self._array}[({vector}) * 2] = ({value}).xy;")
        self.code.line(f"{self._array}[({vector}) * 2 + 1] = ({value}).zw;")

    def load_factor(self, side: Side, element: str, pitch: int, k_major: bool) -> str:
        """Names the factor that starts at this element of the array, with lines `pitch` vectors apart."""
        shape = self.shape
        columns, rows = (shape.k, shape.m) if side == "left" else (shape.n, shape.k)
        kind = f"subgroup_matrix_{side}<{shape.terms}, {columns}, {rows}>"
        order = "row_major" if k_major == (side == "left") else "col_major"
        return self.code.snapshot(
            f"subgroupMatrixLoad<{kind}, {order}>(&{self._array}, u32({element}), {self._stride(pitch)})"
        )

    def multiply_add(self, sums: str, left: str, right: str) -> None:
        self.code.line(f"{sums} = subgroupMatrixMultiplyAccumulate({left}, {right}, {sums});")

    def store_sums(self, sums: str, vector: str, pitch: int) -> None:
        """Lays them out from this vector on, in rows that are `pitch` vectors apart."""
        place = f"&{self._array}, {self._element(vector)}"
        self.code.line(f"subgroupMatrixStore<row_major>({place}, {sums}, {self._stride(pitch)});")

    def load_sums(self, sums: str, vector: str, pitch: int) -> None:
        """The reverse of `store_sums`."""
        place = f"&{self._array}, {self._element(vector)}, {self._stride(pitch)}"
        self.code.line(f"{sums} = subgroupMatrixLoad<{self._sums_type}, row_major>({place});")

    @property
    def _sums_type(self) -> str:
        return f"subgroup_matrix_result<{self.shape.sums}, {self.shape.n}, {self.shape.m}>"

    def _element(self, vector: str) -> str:
        return f"u32({vector})" if self._per_vector == 1 else f"u32({vector}) * 2u"

    def _stride(self, pitch: int) -> str:
        return f"{pitch * self._per_vector}u"
