package chunk

import "reflect"

// DataType is the type of an array's elements, by its name in Zarr.
type DataType string

// The data types. Go has no 16-bit floats, so Float16 and BFloat16 are read and
// written as their bits, in uint16.
const (
	Bool       DataType = "bool"
	Int8       DataType = "int8"
	Int16      DataType = "int16"
	Int32      DataType = "int32"
	Int64      DataType = "int64"
	Uint8      DataType = "uint8"
	Uint16     DataType = "uint16"
	Uint32     DataType = "uint32"
	Uint64     DataType = "uint64"
	Float16    DataType = "float16"
	BFloat16   DataType = "bfloat16"
	Float32    DataType = "float32"
	Float64    DataType = "float64"
	Complex64  DataType = "complex64"
	Complex128 DataType = "complex128"
)

// Element is the Go type of a buffer's elements. It must match the array's [DataType], or be byte, which gives the raw
// memory of any data type.
type Element interface {
	~bool | ~int8 | ~int16 | ~int32 | ~int64 | ~uint8 | ~uint16 | ~uint32 | ~uint64 |
		~float32 | ~float64 | ~complex64 | ~complex128
}

// goTypes has the Go type of each data type's elements.
var goTypes = map[DataType]reflect.Type{
	Bool: reflect.TypeFor[bool](),
	Int8: reflect.TypeFor[int8](), Int16: reflect.TypeFor[int16](), Int32: reflect.TypeFor[int32](), Int64: reflect.TypeFor[int64](),
	Uint8: reflect.TypeFor[uint8](), Uint16: reflect.TypeFor[uint16](), Uint32: reflect.TypeFor[uint32](), Uint64: reflect.TypeFor[uint64](),
	Float16: reflect.TypeFor[uint16](), BFloat16: reflect.TypeFor[uint16](),
	Float32: reflect.TypeFor[float32](), Float64: reflect.TypeFor[float64](),
	Complex64: reflect.TypeFor[complex64](), Complex128: reflect.TypeFor[complex128](),
}

// Size returns the bytes in one element, or 0 for an unknown type.
func (t DataType) Size() int {
	if goType, known := goTypes[t]; known {
		return int(goType.Size())
	}
	return 0
}

// component returns the type of each half of a complex type, or else t.
func (t DataType) component() DataType {
	switch t {
	case Complex64:
		return Float32
	case Complex128:
		return Float64
	default:
		return t
	}
}

func (t DataType) isFloat() bool {
	return t == Float16 || t == BFloat16 || t == Float32 || t == Float64
}
