package compare

import (
	"compress/gzip"
	"io"
	"reflect"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
)

// These are the numbers of some fields in pprof's profile.proto.
const (
	profileSamples, profileLocations, profileFunctions, profileStrings = 2, 4, 5, 6
	sampleLocations, sampleValues                                      = 1, 2
	locationID, locationLines                                          = 1, 4
	lineFunction                                                       = 1
	functionID, functionNameIndex                                      = 1, 2
)

// functionName returns the name that a function has in profiles.
func functionName(function any) string {
	return runtime.FuncForPC(reflect.ValueOf(function).Pointer()).Name()
}

// cpuTimeIn returns the time that a CPU profile has in a function, and in what that calls.
func cpuTimeIn(b *testing.B, compressed, name string) (total time.Duration) {
	reader, err := gzip.NewReader(strings.NewReader(compressed))
	must(b, err)
	profile, err := io.ReadAll(reader)
	must(b, err)
	texts := fieldsOf(b, profile, profileStrings)
	functions, locations := map[uint64]bool{}, map[uint64]bool{}
	for _, function := range fieldsOf(b, profile, profileFunctions) {
		functions[numberOf(b, function, functionID)] = string(texts[numberOf(b, function, functionNameIndex)]) == name
	}
	// A location has one line for each function that is inlined there.
	inFunction := func(line []byte) bool { return functions[numberOf(b, line, lineFunction)] }
	for _, location := range fieldsOf(b, profile, profileLocations) {
		locations[numberOf(b, location, locationID)] = slices.ContainsFunc(fieldsOf(b, location, locationLines), inFunction)
	}
	for _, sample := range fieldsOf(b, profile, profileSamples) {
		if slices.ContainsFunc(numbersOf(b, sample, sampleLocations), func(id uint64) bool { return locations[id] }) {
			total += time.Duration(numbersOf(b, sample, sampleValues)[1]) // the values are a count and nanoseconds
		}
	}
	return total
}

// fieldsOf returns the bytes of each occurrence of a field in a protobuf message.
func fieldsOf(b *testing.B, message []byte, want protowire.Number) (fields [][]byte) {
	for len(message) > 0 {
		number, kind, length := protowire.ConsumeField(message)
		must(b, protowire.ParseError(length))
		if number == want {
			field := message[protowire.SizeTag(number):length]
			if kind == protowire.BytesType {
				field, _ = protowire.ConsumeBytes(field)
			}
			fields = append(fields, field)
		}
		message = message[length:]
	}
	return fields
}

// numbersOf returns the integers of a field, whether or not they are packed.
func numbersOf(b *testing.B, message []byte, want protowire.Number) (numbers []uint64) {
	for rest := slices.Concat(fieldsOf(b, message, want)...); len(rest) > 0; {
		number, length := protowire.ConsumeVarint(rest)
		must(b, protowire.ParseError(length))
		numbers, rest = append(numbers, number), rest[length:]
	}
	return numbers
}

// numberOf returns the integer of a field that is not repeated. A message leaves it out if it is 0.
func numberOf(b *testing.B, message []byte, want protowire.Number) uint64 {
	return append(numbersOf(b, message, want), 0)[0]
}
