package chunk

import (
	"encoding/binary"
	"encoding/json"
	"math"
	"reflect"
	"strconv"
	"strings"

	"github.com/x448/float16"
)

// fillJSON returns a fill value in the form that marshals to Zarr's JSON. It does not check that the value fits t;
// parseFill does that later.
func fillJSON(t DataType, value any) any {
	v := reflect.ValueOf(value)
	switch {
	case value == nil && t == Bool:
		return false
	case value == nil:
		return fillJSON(t, 0)
	case v.CanComplex():
		return []any{floatJSON(real(v.Complex())), floatJSON(imag(v.Complex()))}
	case t.component() != t:
		return []any{fillJSON(t.component(), value), 0}
	case v.CanFloat():
		return floatJSON(v.Float())
	default:
		return value
	}
}

func floatJSON(f float64) any {
	switch {
	case math.IsNaN(f):
		return "NaN"
	case math.IsInf(f, 1):
		return "Infinity"
	case math.IsInf(f, -1):
		return "-Infinity"
	case f == 0 && math.Signbit(f):
		return json.Number("-0.0") // "-0" would be read as an integer, and lose its sign
	default:
		return f
	}
}

// parseFill returns the little-endian bytes of the element that a JSON fill value stands for.
func parseFill(t DataType, text json.RawMessage) ([]byte, error) {
	components := []json.RawMessage{text}
	ok := true
	if t.component() != t {
		components = nil
		ok = json.Unmarshal(text, &components) == nil && len(components) == 2
	}
	var element []byte
	for i := 0; ok && i < len(components); i++ {
		var bits uint64
		bits, ok = parseBits(t.component(), string(components[i]))
		element = append(element, binary.LittleEndian.AppendUint64(nil, bits)[:t.component().Size()]...)
	}
	if !ok {
		return nil, invalid("fill value %.100q is no %s", text, t)
	}
	return element, nil
}

// parseBits returns the bits of a JSON value of type t, which is not a complex type.
func parseBits(t DataType, text string) (bits uint64, ok bool) {
	width := 8 * t.Size()
	switch {
	case t == Bool && text == "true":
		return 1, true
	case t == Bool:
		return 0, text == "false"
	case t.isFloat():
		return parseFloatBits(t, text)
	}
	text = strings.TrimSuffix(text, ".0")
	if strings.HasPrefix(string(t), "int") {
		n, err := strconv.ParseInt(text, 10, width)
		return uint64(n), err == nil
	}
	n, err := strconv.ParseUint(text, 10, width)
	return n, err == nil
}

// quietNaN has the bits that Zarr means by "NaN", which differ from the bits of Go's own NaN.
var quietNaN = map[DataType]uint64{Float16: 0x7e00, BFloat16: 0x7fc0, Float32: 0x7fc00000, Float64: 0x7ff8 << 48}

// parseFloatBits accepts a number, the names of NaN and the infinities, and raw bits as a string in hexadecimal.
func parseFloatBits(t DataType, text string) (bits uint64, ok bool) {
	switch text {
	case `"NaN"`:
		return quietNaN[t], true
	case `"Infinity"`:
		return floatBits(t, math.Inf(1)), true
	case `"-Infinity"`:
		return floatBits(t, math.Inf(-1)), true
	}
	if digits, isHex := strings.CutPrefix(text, `"0x`); isHex {
		bits, err := strconv.ParseUint(strings.TrimSuffix(digits, `"`), 16, 8*t.Size())
		return bits, err == nil
	}
	f, err := strconv.ParseFloat(text, 64)
	// A finite number is refused if it would round to infinity.
	return floatBits(t, f), err == nil && floatBits(t, math.Abs(f)) != floatBits(t, math.Inf(1))
}

// floatBits rounds f to the floating-point type t, and returns its bits.
func floatBits(t DataType, f float64) uint64 {
	switch single := roundToOdd(f); t {
	case Float16:
		return uint64(float16.Fromfloat32(math.Float32frombits(single)).Bits())
	case BFloat16:
		return uint64((single + 0x7fff + single>>16&1) >> 16) // to the nearest, and ties to even
	case Float32:
		return uint64(math.Float32bits(float32(f)))
	default:
		return math.Float64bits(f)
	}
}

// roundToOdd converts f to a float32 by truncating, and sets the lowest bit if that lost anything. Rounding the result
// to 16 bits then gives the same answer as rounding f directly, which would not be so after rounding to nearest.
func roundToOdd(f float64) uint32 {
	nearest := float32(f)
	bits := math.Float32bits(nearest)
	if math.Abs(float64(nearest)) > math.Abs(f) {
		bits--
	}
	if float64(nearest) != f {
		bits |= 1
	}
	return bits
}

// fillValue returns an element as a Go value. The 16-bit floats become float32.
func fillValue(t DataType, element []byte) any {
	switch t {
	case Float16:
		return float16.Frombits(binary.LittleEndian.Uint16(element)).Float32()
	case BFloat16:
		return math.Float32frombits(uint32(binary.LittleEndian.Uint16(element)) << 16)
	}
	value := reflect.New(goTypes[t])
	_, _ = binary.Decode(element, binary.LittleEndian, value.Interface()) // the sizes agree
	return value.Elem().Interface()
}

// repeat fills dst, whose length is a whole number of elements, with copies of element.
func repeat(dst, element []byte) {
	for n := copy(dst, element); n < len(dst); {
		n += copy(dst[n:], dst[:n])
	}
}
