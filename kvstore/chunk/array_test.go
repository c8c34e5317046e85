package chunk_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"pgregory.net/rapid"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/kvstore/chunk"
	"github.com/remotedram/remotedram/server"
)

var must, wantError = testutil.Must, testutil.WantError

func connect(t testing.TB, path testutil.Path) *client.Client {
	return path.Dial(t, path.Start(t, server.Config{Memory: 64 << 20}).Addr())
}

func box(start, shape []int64) chunk.Box { return chunk.Box{Start: start, Shape: shape} }

// elements returns the place in the array of each element of a box.
func elements(shape []int64, b chunk.Box) []int64 {
	places := []int64{0}
	for i, length := range shape {
		var deeper []int64
		for _, place := range places {
			for j := range b.Shape[i] {
				deeper = append(deeper, place*length+b.Start[i]+j)
			}
		}
		places = deeper
	}
	return places
}

func drawBox(t *rapid.T, shape []int64) (b chunk.Box) {
	for _, length := range shape {
		start := rapid.Int64Range(0, length).Draw(t, "start")
		b = box(append(b.Start, start), append(b.Shape, length-start-rapid.Int64Range(0, length-start).Draw(t, "short")))
	}
	return b
}

func TestBoxesAgreeWithASlice(t *testing.T) {
	ones := map[chunk.DataType][]byte{
		chunk.Int8: {1}, chunk.Float16: {0, 0x3c}, chunk.BFloat16: {0x80, 0x3f}, chunk.Uint32: {1, 0, 0, 0},
		chunk.Complex128: {6: 0xf0, 7: 0x3f, 15: 0},
	}
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		c := connect(t, path)
		rapid.Check(t, func(r *rapid.T) {
			must(t, c.DeleteRange(t.Context(), "", ""))
			shape := rapid.SliceOfN(rapid.Int64Range(0, 20), 0, 3).Draw(r, "shape")
			spec := chunk.Spec{
				Shape: shape, FillValue: 1, ChunkShape: rapid.SliceOfN(rapid.Int64Range(2, 12), len(shape), len(shape)).Draw(r, "chunks"),
				DataType: rapid.SampledFrom([]chunk.DataType{chunk.Int8, chunk.Float16, chunk.BFloat16, chunk.Uint32, chunk.Complex128}).Draw(r, "type"),
				Codecs:   rapid.SliceOfN(rapid.SampledFrom([]chunk.Codec{chunk.CRC32C(), chunk.Zstd(1), chunk.Gzip(0)}), 0, 2).Draw(r, "codecs"),
			}
			a, err := chunk.Create(t.Context(), c, "a", spec)
			must(t, err)
			size := int64(spec.DataType.Size())
			model := bytes.Repeat(ones[spec.DataType], len(elements(shape, a.Bounds())))
			random := rand.NewChaCha8([32]byte{rapid.Byte().Draw(r, "seed")})
			for _, next := range []chunk.Box{drawBox(r, shape), drawBox(r, shape), a.Bounds()} {
				written := drawBox(r, shape)
				data := make([]byte, int64(len(elements(shape, written)))*size)
				_, _ = random.Read(data)
				for i, place := range elements(shape, written) {
					copy(model[place*size:][:size], data[int64(i)*size:])
				}
				var want []byte
				for _, place := range elements(shape, next) {
					want = append(want, model[place*size:][:size]...)
				}
				got := bytes.Repeat([]byte{0xee}, len(want))
				if err := errors.Join(chunk.Write(t.Context(), a, written, data), chunk.Read(t.Context(), a, next, got)); err != nil || !bytes.Equal(got, want) {
					r.Fatalf("box %v is wrong after a write of %v: %v", next, written, err)
				}
			}
		})
	}, testutil.Shm, testutil.GRPC)
}

func TestRacingWritersLoseNothing(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		const writers, each = 8, 40
		a, err := chunk.Create(t.Context(), connect(t, path), "a", chunk.Spec{
			Shape: []int64{writers * each}, ChunkShape: []int64{writers * each}, DataType: chunk.Int64, FillValue: -1,
		})
		must(t, err)
		var group sync.WaitGroup
		for writer := range int64(writers) {
			group.Go(func() {
				for i := writer; i < writers*each; i += writers {
					if err := chunk.Write(t.Context(), a, box([]int64{i}, []int64{1}), []int64{i}); err != nil {
						t.Error(err)
					}
				}
			})
		}
		group.Wait()
		got := make([]int64, writers*each)
		must(t, chunk.Read(t.Context(), a, a.Bounds(), got))
		if !slices.Equal(got, elements(a.Spec().Shape, a.Bounds())) {
			t.Fatalf("updates were lost: %v", got)
		}
	})
}

func TestAWriteToAnEdgeChunkKeepsWhatTheArrayGrewBy(t *testing.T) {
	c := connect(t, testutil.Shm)
	before, err := openDocument(t, c, "shape", "[6]")
	must(t, err)
	after, err := openDocument(t, c, "shape", "[8]")
	must(t, err)
	must(t, chunk.Write(t.Context(), after, box([]int64{6}, []int64{2}), []byte("67")))
	must(t, chunk.Write(t.Context(), before, before.Bounds(), []byte("012345")))
	got := make([]byte, 8)
	if err := chunk.Read(t.Context(), after, after.Bounds(), got); err != nil || string(got) != "01234567" {
		t.Fatalf("read %q, %v", got, err)
	}
}

func TestChunksThatShrinkALotAreRead(t *testing.T) {
	c, want := connect(t, testutil.Shm), bytes.Repeat([]byte{7}, 9<<20)
	for _, codec := range []chunk.Codec{chunk.Zstd(1), chunk.Gzip(1)} {
		shape := []int64{int64(len(want))}
		a, err := chunk.Create(t.Context(), c, codec.String(), chunk.Spec{Shape: shape, ChunkShape: shape, DataType: chunk.Uint8, Codecs: []chunk.Codec{codec}})
		must(t, err)
		got := make([]byte, len(want))
		if err := errors.Join(chunk.Write(t.Context(), a, a.Bounds(), want), chunk.Read(t.Context(), a, a.Bounds(), got)); err != nil || !bytes.Equal(got, want) {
			t.Fatalf("%v: %v", codec, err)
		}
	}
}

func TestAHalfFloatIsRoundedOnce(t *testing.T) {
	a, err := chunk.Create(t.Context(), connect(t, testutil.Shm), "a", chunk.Spec{DataType: chunk.Float16, FillValue: 1.00048828225})
	must(t, err)
	if got := a.Spec().FillValue; got != float32(1.0009765625) {
		t.Fatalf("got %v", got)
	}
}

func TestSpecSurvivesOpen(t *testing.T) {
	c := connect(t, testutil.Shm)
	for dataType, fill := range map[chunk.DataType]any{
		chunk.Bool: true, chunk.Int64: int64(math.MinInt64), chunk.Uint64: uint64(math.MaxUint64), chunk.Float16: float32(-0.5),
		chunk.Float32: float32(0.1), chunk.Float64: math.Inf(-1), chunk.Complex64: complex64(1 - 2i),
	} {
		spec := chunk.Spec{
			Shape: []int64{5}, ChunkShape: []int64{2}, DataType: dataType, FillValue: fill,
			Codecs: []chunk.Codec{chunk.Zstd(3), chunk.CRC32C()}, DimensionNames: []string{"x"}, Attributes: []byte(`{"unit":"K"}`),
		}
		_, err := chunk.Create(t.Context(), c, string(dataType), spec)
		must(t, err)
		_, err = chunk.Create(t.Context(), c, string(dataType)+"/", spec)
		wantError(t, err, kvstore.ErrConflict)
		a, err := chunk.Open(t.Context(), c, string(dataType))
		must(t, err)
		if got := a.Spec(); !reflect.DeepEqual(got, spec) {
			t.Errorf("got %+v, want %+v", got, spec)
		}
	}
}

func TestWrongArgumentsChangeNothing(t *testing.T) {
	c, ctx, one := connect(t, testutil.Shm), t.Context(), []int64{1}
	_, err := chunk.Open(ctx, c, "a")
	wantError(t, err, kvstore.ErrNotFound)
	for _, spec := range []chunk.Spec{
		{}, {DataType: chunk.Float16, FillValue: -70000}, {DataType: chunk.Int8, FillValue: 128}, {DataType: chunk.Uint8, FillValue: 1.5}, {DataType: chunk.Int8, Shape: one},
		{DataType: chunk.Int8, Codecs: []chunk.Codec{chunk.Gzip(10)}}, {DataType: chunk.Int8, Attributes: []byte("[]")},
	} {
		_, err = chunk.Create(ctx, c, "a", spec)
		wantError(t, err, chunk.ErrInvalid)
	}
	a, err := chunk.Create(ctx, c, "a", chunk.Spec{Shape: []int64{4}, ChunkShape: one, DataType: chunk.Float32})
	must(t, err)
	wantError(t, chunk.Write(ctx, a, a.Bounds(), make([]int32, 4)), chunk.ErrInvalid)
	wantError(t, chunk.Write(ctx, a, a.Bounds(), make([]float32, 5)), chunk.ErrInvalid)
	wantError(t, chunk.Write(ctx, a, chunk.Box{}, []float32{1}), chunk.ErrInvalid)
	for _, start := range []int64{-1, 4, math.MaxInt64} {
		wantError(t, chunk.Write(ctx, a, box([]int64{start}, one), []float32{1}), kvstore.ErrOutOfRange)
	}
	cancelled, cancel := context.WithCancel(ctx)
	cancel()
	wantError(t, chunk.Write(cancelled, a, a.Bounds(), make([]float32, 4)), context.Canceled)
	if page, err := c.List(ctx, kvstore.Query{}); err != nil || len(page.Entries) != 1 {
		t.Fatalf("the store has %v, %v", page.Entries, err)
	}
}

// spy records what an array asks of its store.
type spy struct {
	*client.Client
	fetched     atomic.Int64
	beforeParts func(parts []kvstore.Part)
}

func (s *spy) Get(ctx context.Context, key string, opts ...kvstore.ReadOption) ([]byte, kvstore.Info, error) {
	value, info, err := s.Client.Get(ctx, key, opts...)
	s.fetched.Add(int64(len(value)))
	return value, info, err
}

func (s *spy) GetParts(ctx context.Context, key string, parts []kvstore.Part, opts ...kvstore.ReadOption) (kvstore.Info, error) {
	s.beforeParts(parts)
	for _, part := range parts {
		s.fetched.Add(int64(len(part.Buf)))
	}
	return s.Client.GetParts(ctx, key, parts, opts...)
}

func TestRawChunksLandInTheCallersBuffer(t *testing.T) {
	dst := make([]byte, 4*128)
	var direct atomic.Int64
	s := &spy{Client: connect(t, testutil.Shm), beforeParts: func(parts []kvstore.Part) {
		for _, part := range parts {
			for at := 0; at < len(dst); at += 64 {
				if &part.Buf[0] == &dst[at] {
					direct.Add(int64(len(part.Buf)))
				}
			}
		}
	}}
	a, err := chunk.Create(t.Context(), s, "a", chunk.Spec{Shape: []int64{4, 128}, ChunkShape: []int64{2, 64}, DataType: chunk.Uint8})
	must(t, err)
	src := bytes.Repeat([]byte("0123456"), len(dst))[:len(dst)]
	must(t, chunk.Write(t.Context(), a, a.Bounds(), src))
	must(t, chunk.Read(t.Context(), a, a.Bounds(), dst))
	if !bytes.Equal(dst, src) || direct.Load() != 512 || s.fetched.Load() != 512 {
		t.Fatalf("%d of %d bytes were fetched in place", direct.Load(), s.fetched.Load())
	}
}

// putShard stores four chunks of 1000 bytes, all of one value, starting with chunk first.
func putShard(t *testing.T, c *client.Client, value byte, first int) {
	var chunks, index []byte
	for i := range 4 {
		chunks = append(chunks, bytes.Repeat([]byte{value + byte((i+first)%4)}, 1000)...)
		index = binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(index, uint64((i+4-first)%4*1000)), 1000)
	}
	if _, err := c.PutParts(t.Context(), "a/c/0", [][]byte{chunks, index}); err != nil {
		t.Error(err)
	}
}

func TestShardsAreReadByRangeFromOneGeneration(t *testing.T) {
	s := &spy{Client: connect(t, testutil.Shm), beforeParts: func([]kvstore.Part) {}}
	a, err := openDocument(t, s, "shape", "[4000]", "chunk_grid", grid("[4000]"), "codecs", sharded("[1000]", `["bytes"]`))
	must(t, err)
	putShard(t, s.Client, 10, 0)
	s.fetched.Store(0)
	got := make([]byte, 2)
	must(t, chunk.Read(t.Context(), a, box([]int64{999}, []int64{2}), got))
	if !bytes.Equal(got, []byte{10, 11}) || s.fetched.Load() != 64+2 {
		t.Fatalf("read %v by fetching %d bytes", got, s.fetched.Load())
	}

	// The shard is rewritten in another order after every read of its index.
	rewrites := 0
	s.beforeParts = func([]kvstore.Part) {
		rewrites++
		putShard(t, s.Client, 20, rewrites%4)
	}
	must(t, chunk.Read(t.Context(), a, box([]int64{999}, []int64{2}), got))
	if !bytes.Equal(got, []byte{20, 21}) {
		t.Fatalf("read %v", got)
	}
	wantError(t, chunk.Write(t.Context(), a, box([]int64{0}, []int64{2}), got), errors.ErrUnsupported)
}
