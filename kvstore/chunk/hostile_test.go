package chunk_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/kvstore/chunk"
)

func grid(shape string) string {
	return `{"name":"regular","configuration":{"chunk_shape":` + shape + `}}`
}

func sharded(shape, codecs string) string {
	return `[{"name":"sharding_indexed","configuration":{"chunk_shape":` + shape + `,"codecs":` + codecs +
		`,"index_codecs":[{"name":"bytes","configuration":{"endian":"little"}}]}}]`
}

// document returns the zarr.json of an array of eight bytes in one chunk. changes are pairs of a field's name and the
// JSON to put there instead.
func document(changes ...string) []byte {
	fields := map[string]string{
		"zarr_format": "3", "node_type": `"array"`, "shape": "[8]", "data_type": `"uint8"`, "fill_value": "0",
		"chunk_grid": grid("[8]"), "chunk_key_encoding": `{"name":"default"}`, "codecs": `["bytes"]`,
	}
	for change := range slices.Chunk(changes, 2) {
		fields[change[0]] = change[1]
	}
	var members []string
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		members = append(members, fmt.Sprintf("%q:%s", name, fields[name]))
	}
	return []byte("{" + strings.Join(members, ",") + "}")
}

func store(t testing.TB, s chunk.Store, key string, value []byte) {
	t.Helper()
	_, err := s.PutParts(t.Context(), key, [][]byte{value})
	must(t, err)
}

func openDocument(t *testing.T, s chunk.Store, changes ...string) (*chunk.Array, error) {
	store(t, s, "a/zarr.json", document(changes...))
	return chunk.Open(t.Context(), s, "a")
}

func wantRefusal(t *testing.T, err, kind error, words string) {
	t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), words) || len(err.Error()) > 1000 {
		t.Errorf("got %.1000v, want %v with %q", err, kind, words)
	}
}

func TestHostileMetadataIsRefused(t *testing.T) {
	c := connect(t, testutil.Shm)
	nested := `["bytes"]`
	for range 300 {
		nested = sharded("[8]", nested)
	}
	for words, changes := range map[string][]string{
		"63 bits":            {"shape", "[4294967296,4294967296]", "chunk_grid", grid("[1,1]")},
		"negative":           {"shape", "[-1]"},
		"cannot unmarshal":   {"shape", "[1" + strings.Repeat("0", 5000) + "]"},
		"32 dimensions":      {"shape", "[1" + strings.Repeat(",1", 10_000) + "]"},
		"outside its attr":   {"codecs", `[""` + strings.Repeat(`,""`, 1<<20) + "]"},
		"3 codecs compress":  {"codecs", `["bytes","zstd","gzip","zstd"]`},
		"between 1 and":      {"chunk_grid", grid("[0]")},
		"has 2 dimensions":   {"chunk_grid", grid("[1,1]")},
		"limit of 107374182": {"shape", "[1,1]", "chunk_grid", grid("[4294967296,4294967296]")},
		"limit of 4194304":   {"chunk_grid", grid("[1099511627776]"), "codecs", sharded("[1]", `["bytes"]`)},
		"do not divide":      {"codecs", sharded("[3]", `["bytes"]`)},
		"max depth":          {"attributes", `{"a":` + strings.Repeat("[", 1<<20)},
		"limit of 16777216":  {"attributes", `{"a":"` + strings.Repeat("a", 16<<20) + `"}`},
		"from 1 to 8":        {"codecs", `["bytes"` + strings.Repeat(`,"gzip"`, 1000) + "]"},
		"is no uint8":        {"fill_value", "256"},
		"endian":             {"data_type", `"int32"`},
		`"group"`:            {"node_type", `"group"`},
		"separator":          {"chunk_key_encoding", `{"name":"v2","configuration":{"separator":"/../"}}`},
	} {
		_, err := openDocument(t, c, changes...)
		wantRefusal(t, err, chunk.ErrInvalid, words)
	}
	for words, changes := range map[string][]string{
		`"blosc"`:            {"codecs", `["bytes",{"name":"blosc"}]`},
		`"transpose"`:        {"codecs", sharded("[4]", `["transpose","bytes"]`)},
		`"sharding_indexed"`: {"codecs", nested},
		`"\x1b[2J"`:          {"data_type", `{"name":"\u001b[2J"}`},
		`"future"`:           {"future", "{}"},
	} {
		_, err := openDocument(t, c, changes...)
		wantRefusal(t, err, errors.ErrUnsupported, words)
	}
	_, err := openDocument(t, c, "future", `{"must_understand":false}`)
	must(t, err)
	store(t, c, "old/.zarray", []byte("{}"))
	_, err = chunk.Open(t.Context(), c, "old")
	wantRefusal(t, err, errors.ErrUnsupported, `Zarr format "2"`)
}

func TestHostileChunksAreRefusedInLittleMemory(t *testing.T) {
	c := connect(t, testutil.Shm)
	var gzipped, streamed bytes.Buffer
	zeros := make([]byte, 32<<20)
	g := gzip.NewWriter(&gzipped)
	z, err := zstd.NewWriter(&streamed)
	must(t, err)
	_, _ = g.Write(zeros)
	_, _ = z.Write(zeros)
	must(t, errors.Join(g.Close(), z.Close()))
	index := func(offset, size uint64) []byte {
		return binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(nil, offset), size)
	}
	shard := sharded("[131072]", `["bytes"]`)
	for _, test := range []struct {
		codecs string
		stored []byte
		words  string
	}{
		{`["bytes","gzip"]`, gzipped.Bytes(), "decompresses to more"},
		{`["bytes","zstd"]`, streamed.Bytes(), "decompresses to more"},
		{`["bytes","zstd"]`, z.EncodeAll(zeros, nil), "decompresses to more"},
		{`["bytes","zstd"]`, z.EncodeAll(zeros[:9], nil), "decodes to 9 bytes"},
		{`["bytes","gzip"]`, gzipped.Bytes()[:20], "unexpected EOF"},
		{`["bytes","gzip"]`, zeros[:16<<20], "at most"},
		{`["bytes","crc32c"]`, zeros[:131076], "checksum"},
		{`["bytes"]`, zeros[:9], "9 bytes are stored"},
		{shard, zeros[:9], "shorter than its index"},
		{shard, index(8, math.MaxUint64-7), "the index has"},
		{shard, index(0, 16), "16 bytes are stored"},
	} {
		a, err := openDocument(t, c, "chunk_grid", grid("[131072]"), "codecs", test.codecs)
		must(t, err)
		store(t, c, "a/c/0", test.stored)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		wantRefusal(t, chunk.Read(t.Context(), a, a.Bounds(), make([]byte, 8)), chunk.ErrInvalid, test.words)
		runtime.ReadMemStats(&after)
		if after.TotalAlloc-before.TotalAlloc > 4<<20 {
			t.Errorf("%s took %d bytes", test.words, after.TotalAlloc-before.TotalAlloc)
		}
	}
}

func TestAFewBytesDoNotCostTheChunkThatMetadataPromises(t *testing.T) {
	c := connect(t, testutil.Shm)
	a, err := openDocument(t, c, "chunk_grid", grid("[1073741824]"), "codecs", `["bytes","zstd","zstd"]`)
	must(t, err)
	z, err := zstd.NewWriter(nil)
	must(t, err)
	store(t, c, "a/c/0", z.EncodeAll(z.EncodeAll([]byte("short"), nil), nil))
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	wantRefusal(t, chunk.Read(t.Context(), a, a.Bounds(), make([]byte, 8)), chunk.ErrInvalid, "decodes to 5 bytes")
	runtime.ReadMemStats(&after)
	if after.TotalAlloc-before.TotalAlloc > 16<<20 {
		t.Errorf("it took %d bytes", after.TotalAlloc-before.TotalAlloc)
	}
}

// FuzzArray checks that a stored array is read, or refused for a stated reason.
func FuzzArray(f *testing.F) {
	f.Add(document(), []byte("01234567"))
	f.Add(document("codecs", `["bytes","zstd","gzip","crc32c"]`), []byte("\x00\x00\x00\x00"))
	f.Add(document("codecs", sharded("[4]", `["bytes"]`)), bytes.Repeat([]byte{0xff}, 32))
	f.Add(document("data_type", `"complex64"`, "fill_value", `["NaN","0x1"]`, "codecs", `[{"name":"bytes","configuration":{"endian":"big"}}]`), make([]byte, 64))
	c := connect(f, testutil.Shm)
	f.Fuzz(func(t *testing.T, metadata, stored []byte) {
		store(t, c, "a/zarr.json", metadata)
		store(t, c, "a/c/0", stored)
		a, err := chunk.Open(t.Context(), c, "a")
		if err == nil {
			b, size := a.Bounds(), a.Spec().DataType.Size()
			for i := range b.Shape {
				b.Shape[i] = min(b.Shape[i], max(1, 5-int64(i)))
				size *= int(b.Shape[i])
			}
			err = chunk.Read(t.Context(), a, b, make([]byte, size))
		}
		if err != nil && !errors.Is(err, chunk.ErrInvalid) && !errors.Is(err, errors.ErrUnsupported) {
			t.Fatal(err)
		}
	})
}
