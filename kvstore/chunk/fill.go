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

// fillJSON returns a Go value as Zarr spells it. parseFill then judges whether the type can hold it.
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

// parseFill returns one element, little-endian.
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

// quietNaN is the bits that Zarr means by "NaN". Go's own NaN has others.
var quietNaN = map[DataType]uint64{Float16: 0x7e00, BFloat16: 0x7fc0, Float32: 0x7fc00000, Float64: 0x7ff8 << 48}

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
	// Too large a number would turn into infinity.
	return floatBits(t, f), err == nil && floatBits(t, math.Abs(f)) != floatBits(t, math.Inf(1))
}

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

// roundToOdd returns the bits of a float32 that a second rounding takes to the same place as one would take f.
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

// repeat fills dst, a whole number of elements.
func repeat(dst, element []byte) {
	for n := copy(dst, element); n < len(dst); {
		n += copy(dst[n:], dst[:n])
	}
}
