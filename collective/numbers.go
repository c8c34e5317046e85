package collective

import (
	"fmt"
	"math"
	"reflect"
	"slices"

	"github.com/x448/float16"

	"github.com/remotedram/remotedram/internal/base/memory"
)

// Float16 is the bits of an IEEE 754 half-precision number.
type Float16 uint16

// BFloat16 is the upper 16 bits of a float32.
type BFloat16 uint16

// Number is the type of a call's elements. All ranks must use the same type, except that int matches int64 and uint
// matches uint64.
type Number interface {
	integer | Float16 | BFloat16 | float32 | float64
}

type integer interface {
	int | int8 | int16 | int32 | int64 | uint | uint8 | uint16 | uint32 | uint64
}

// Reduction is the operation with which a reducing call combines elements.
type Reduction uint8

// The reductions. Integers wrap around. Min and Max give NaN if either operand is NaN.
const (
	Sum Reduction = iota + 1
	Product
	Min
	Max
)

// String returns a word such as "sum".
func (r Reduction) String() string {
	if r < Sum || r > Max {
		return fmt.Sprint("reduction ", uint8(r))
	}
	return [...]string{"sum", "product", "min", "max"}[r-Sum]
}

// kind identifies an element type, as an index into kinds. It is sent to other ranks, so the order of kinds is part of
// the protocol.
type kind uint8

// kindInfo has the arithmetic of one element type, on buffers of bytes.
type kindInfo struct {
	name    string
	element reflect.Type
	// combine sets each element of dst to the reduction of the elements of a and b. dst may be a or b.
	combine func(r Reduction, dst, a, b []byte)
	// canonicalizeNaNs gives all NaNs in a buffer the same bits. It does nothing for integers.
	canonicalizeNaNs func([]byte)
}

var kinds = []kindInfo{
	nativeKind[uint8](), nativeKind[uint16](), nativeKind[uint32](), nativeKind[uint64](), nativeKind[int8](), nativeKind[int16](), nativeKind[int32](), nativeKind[int64](),
	withNaN(nativeKind[float32](), uint32(0x7f80_0000)), withNaN(nativeKind[float64](), uint64(0x7ff<<52)),
	withNaN(halfKind[Float16]("float16", widenFloat16, roundFloat16), uint16(0x7c00)),
	withNaN(halfKind[BFloat16]("bfloat16", widenBFloat16, roundBFloat16), uint16(0x7f80)),
}

func kindOf[T Number]() kind {
	element := reflect.TypeFor[T]()
	switch element.Kind() {
	case reflect.Int:
		element = reflect.TypeFor[int64]()
	case reflect.Uint:
		element = reflect.TypeFor[uint64]()
	}
	return kind(slices.IndexFunc(kinds, func(k kindInfo) bool { return k.element == element }))
}

func (k kind) size() int { return int(kinds[k].element.Size()) }

func (k kind) String() string {
	if int(k) >= len(kinds) {
		return "of an unknown type"
	}
	return kinds[k].name
}

// nativeKind describes a type that Go has arithmetic for.
func nativeKind[T integer | float32 | float64]() kindInfo {
	return kindInfo{reflect.TypeFor[T]().Name(), reflect.TypeFor[T](), func(r Reduction, dst, a, b []byte) {
		combine(r, memory.ElementsOf[T](dst), memory.ElementsOf[T](a), memory.ElementsOf[T](b))
	}, func([]byte) {}}
}

func combine[T integer | float32 | float64](r Reduction, dst, a, b []T) {
	a, b = a[:len(dst)], b[:len(dst)]
	switch r {
	case Sum:
		// Sums are most of the work, and Go does not unroll loops.
		i := 0
		for ; i+4 <= len(dst); i += 4 {
			d, x, y := (*[4]T)(dst[i:i+4]), (*[4]T)(a[i:i+4]), (*[4]T)(b[i:i+4])
			d[0], d[1], d[2], d[3] = x[0]+y[0], x[1]+y[1], x[2]+y[2], x[3]+y[3]
		}
		for ; i < len(dst); i++ {
			dst[i] = a[i] + b[i]
		}
	case Product:
		for i := range dst {
			dst[i] = a[i] * b[i]
		}
	case Min:
		for i := range dst {
			dst[i] = min(a[i], b[i])
		}
	case Max:
		for i := range dst {
			dst[i] = max(a[i], b[i])
		}
	}
}

// halfKind describes a 16-bit float, whose arithmetic is done in float32, a block of elements at a time. A float32 has
// enough bits that rounding twice gives the same result as rounding once.
func halfKind[T Float16 | BFloat16](name string, widen func(dst []float32, src []uint16), round func(dst []uint16, src []float32)) kindInfo {
	return kindInfo{name: name, element: reflect.TypeFor[T](), combine: func(r Reduction, dst, a, b []byte) {
		const block = 256
		d, x, y := memory.ElementsOf[uint16](dst), memory.ElementsOf[uint16](a), memory.ElementsOf[uint16](b)
		wide := make([]float32, 2*block)
		for i := 0; i < len(d); i += block {
			n := min(block, len(d)-i)
			left, right := wide[:n], wide[block:][:n]
			widen(left, x[i:])
			widen(right, y[i:])
			combine(r, left, left, right)
			round(d[i:], left)
		}
	}}
}

func widenFloat16(dst []float32, src []uint16) {
	for i := range dst {
		dst[i] = float16.Frombits(src[i]).Float32()
	}
}

func roundFloat16(dst []uint16, src []float32) {
	for i, x := range src {
		dst[i] = float16.Fromfloat32(x).Bits()
	}
}

func widenBFloat16(dst []float32, src []uint16) {
	for i := range dst {
		dst[i] = math.Float32frombits(uint32(src[i]) << 16)
	}
}

// roundBFloat16 rounds to nearest, with ties to even. It needs no special case for NaN: a NaN computed from bfloat16
// operands has zeros in its low 16 bits, so the addition cannot carry into the result.
func roundBFloat16(dst []uint16, src []float32) {
	for i, x := range src {
		bits := math.Float32bits(x)
		dst[i] = uint16((bits + 0x7fff + bits>>16&1) >> 16)
	}
}

// withNaN adds canonicalizeNaNs to a floating-point kind, given the bits of its positive infinity. Ignoring the sign,
// any larger bit pattern is a NaN.
func withNaN[Bits uint16 | uint32 | uint64](k kindInfo, infinity Bits) kindInfo {
	k.canonicalizeNaNs = func(b []byte) {
		elements := memory.ElementsOf[Bits](b)
		for i, x := range elements {
			if x<<1 > infinity<<1 {
				elements[i] = infinity | infinity>>1
			}
		}
	}
	return k
}
