package collective

import (
	"fmt"
	"math"
	"reflect"
	"slices"

	"github.com/x448/float16"

	"github.com/remotedram/remotedram/internal/base/memory"
)

// Float16 holds the bits of an IEEE half-precision number.
type Float16 uint16

// BFloat16 holds the upper half of a float32's bits.
type BFloat16 uint16

// Number is an element. Ranks must agree on its type, in which int and uint count as of 64 bits.
type Number interface {
	integer | Float16 | BFloat16 | float32 | float64
}

type integer interface {
	int | int8 | int16 | int32 | int64 | uint | uint8 | uint16 | uint32 | uint64
}

// Reduction combines two elements.
type Reduction uint8

// Integers wrap around. With a NaN, Min and Max give NaN.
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

// kind is an index into kinds.
type kind uint8

type kindInfo struct {
	name    string
	element reflect.Type
	// combine sets dst, which may be a or b, from them.
	combine func(r Reduction, dst, a, b []byte)
	// settle gives all NaNs the same bits.
	settle func([]byte)
}

var kinds = []kindInfo{
	plain[uint8](), plain[uint16](), plain[uint32](), plain[uint64](), plain[int8](), plain[int16](), plain[int32](), plain[int64](),
	withNaN(plain[float32](), uint32(0x7f80_0000)), withNaN(plain[float64](), uint64(0x7ff<<52)),
	withNaN(half[Float16]("float16", widenFloat16, roundFloat16), uint16(0x7c00)),
	withNaN(half[BFloat16]("bfloat16", widenBFloat16, roundBFloat16), uint16(0x7f80)),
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

func plain[T integer | float32 | float64]() kindInfo {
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

// half works in float32, which has bits enough that rounding twice gives what rounding once would.
func half[T Float16 | BFloat16](name string, widen func(dst []float32, src []uint16), round func(dst []uint16, src []float32)) kindInfo {
	return kindInfo{name: name, element: reflect.TypeFor[T](), combine: func(r Reduction, dst, a, b []byte) {
		const run = 256
		d, x, y := memory.ElementsOf[uint16](dst), memory.ElementsOf[uint16](a), memory.ElementsOf[uint16](b)
		wide := make([]float32, 2*run)
		for i := 0; i < len(d); i += run {
			n := min(run, len(d)-i)
			left, right := wide[:n], wide[run:][:n]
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

// roundBFloat16 rounds to even. A NaN that comes of such numbers has no low bits that could carry.
func roundBFloat16(dst []uint16, src []float32) {
	for i, x := range src {
		bits := math.Float32bits(x)
		dst[i] = uint16((bits + 0x7fff + bits>>16&1) >> 16)
	}
}

func withNaN[Bits uint16 | uint32 | uint64](k kindInfo, infinity Bits) kindInfo {
	k.settle = func(b []byte) {
		elements := memory.ElementsOf[Bits](b)
		for i, x := range elements {
			if x<<1 > infinity<<1 {
				elements[i] = infinity | infinity>>1
			}
		}
	}
	return k
}
