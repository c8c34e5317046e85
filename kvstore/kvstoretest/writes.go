package kvstoretest

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/remotedram/remotedram/internal/base/parallel"
	"github.com/remotedram/remotedram/kvstore"
)

func checkWriteConditions(k *checker) {
	refused := func(value []byte, condition kvstore.WriteOption) {
		k.Helper()
		_, err := k.Put(k.ctx, "k", value, condition)
		k.wantErr(err, kvstore.ErrConflict)
		k.wantErr(k.Delete(k.ctx, "k", condition), kvstore.ErrConflict)
	}
	for _, size := range typicalSizes {
		a, b := random(1, size), random(2, size)
		refused(a, kvstore.IfGeneration(kvstore.Generation{}))
		k.wantErr(k.Delete(k.ctx, "k", kvstore.IfAbsent()), nil)
		first := k.put("k", a, kvstore.IfAbsent())
		refused(b, kvstore.IfAbsent())
		refused(b, kvstore.IfGeneration(kvstore.Generation{}))
		k.wantValue("k", a, first)

		second := k.put("k", a, kvstore.IfGeneration(first))
		refused(b, kvstore.IfGeneration(first))
		k.wantErr(k.Delete(k.ctx, "k", kvstore.IfGeneration(second)), nil)
		refused(b, kvstore.IfGeneration(second))
		k.wantMissing("k")

		// Writing the same bytes under the same key must still give a new generation.
		k.put("k", a)
		refused(b, kvstore.IfGeneration(first))
		refused(b, kvstore.IfGeneration(second))
		k.wantErr(k.Delete(k.ctx, "k"), nil)
	}
}

// checkRacingWriters increments a counter from several goroutines by conditional puts, and checks that no increment is
// lost.
func checkRacingWriters(k *checker) {
	const writers, increments = 6, 15
	for _, size := range []int{8, 600_000} {
		k.put("counter", make([]byte, size))
		increment := func() error {
			// Each conflict is another writer's success, so this many tries are enough.
			for range writers * increments {
				value, info, err := k.Get(k.ctx, "counter")
				if err != nil {
					return err
				}
				binary.BigEndian.PutUint64(value[size-8:], binary.BigEndian.Uint64(value[size-8:])+1)
				_, err = k.Put(k.ctx, "counter", value, kvstore.IfGeneration(info.Generation))
				if !errors.Is(err, kvstore.ErrConflict) {
					return err
				}
			}
			return kvstore.ErrConflict
		}
		parallel.Each(writers, func(int) {
			for range increments {
				if err := increment(); err != nil {
					k.Error(err)
				}
			}
		})
		got, _, err := k.Get(k.ctx, "counter", kvstore.Suffix(8))
		k.wantErr(err, nil)
		k.wantBytes(got, binary.BigEndian.AppendUint64(nil, writers*increments))
	}
}

func checkLimits(k *checker) {
	long := strings.Repeat("k", kvstore.MaxKeySize+1)
	_, putErr := k.Put(k.ctx, long, nil)
	_, _, getErr := k.Get(k.ctx, long)
	_, metaErr := k.Put(k.ctx, "k", nil, kvstore.Meta(make([]byte, kvstore.MaxMetaSize+1)))
	_, listErr := k.List(k.ctx, kvstore.Query{Prefix: long + long})
	gigabyte := slices.Repeat([][]byte{make([]byte, 1<<20)}, 1024)
	_, valueErr := k.PutParts(k.ctx, "k", gigabyte)
	for _, err := range []error{putErr, getErr, k.Delete(k.ctx, long), metaErr, listErr, k.DeleteRange(k.ctx, long+long, ""), valueErr} {
		k.wantErr(err, kvstore.ErrTooLarge)
		if !strings.Contains(err.Error(), "limit") {
			k.Errorf("error %q does not name the limit", err)
		}
	}
	k.wantMissing("k")
}

// checkFull fills the store, and checks that it refuses a write without dropping any value, and reuses the space of
// deleted values.
func checkFull(k *checker) {
	value := random(0, 4<<20)
	var generations []kvstore.Generation
	var err error
	for i := 0; err == nil && i < 100; i++ {
		var generation kvstore.Generation
		value[0] = byte(i)
		generation, err = k.Put(k.ctx, fmt.Sprint(i), value)
		if err == nil {
			generations = append(generations, generation)
		}
	}
	k.wantErr(err, kvstore.ErrFull)
	k.wantMissing(fmt.Sprint(len(generations)))
	for i, generation := range generations {
		value[0] = byte(i)
		k.wantValue(fmt.Sprint(i), value, generation)
	}
	// The space of two deleted values that are not adjacent must be enough for one value of their joint size.
	k.wantErr(errors.Join(k.Delete(k.ctx, "1"), k.Delete(k.ctx, "4")), nil)
	double := random(1, 8<<20)
	k.wantValue("double", double, k.put("double", double))

	// Room for one more value is enough to replace them all in one batch.
	k.wantErr(k.Delete(k.ctx, "0"), nil)
	batch := []kvstore.Write{{Key: "2", Value: value}, {Key: "3", Value: value}, {Key: "5", Value: value}}
	k.wantErr(k.PutBatch(k.ctx, batch), nil)
	k.wantValue("5", value, batch[2].Generation)
}

// checkCancelled checks that a call with a cancelled context changes nothing, and says so.
func checkCancelled(k *checker) {
	ctx, cancel := context.WithCancel(k.ctx)
	cancel()
	for _, size := range typicalSizes {
		generation := k.put("k", random(0, size))
		_, putErr := k.Put(ctx, "k", random(1, size))
		_, _, getErr := k.Get(ctx, "k")
		_, listErr := k.List(ctx, kvstore.Query{})
		batch := []kvstore.Write{{Key: "k"}}
		_ = k.DeleteBatch(ctx, batch)
		for _, err := range []error{putErr, getErr, listErr, batch[0].Err, k.DeleteRange(ctx, "", "")} {
			k.wantErr(err, context.Canceled)
			if errors.Is(err, kvstore.ErrOutcomeUnknown) {
				k.Errorf("a call that was never sent gave %v", err)
			}
		}
		k.wantValue("k", random(0, size), generation)
	}
}

// checkBatches checks large batches of mixed sizes, in which a few entries fail without affecting the others.
func checkBatches(k *checker) {
	const count = 1500
	value := func(i int) []byte {
		if i%100 == 7 {
			return random(i, typicalSizes[i/100%len(typicalSizes)])
		}
		return random(i, i%300)
	}
	writes, reads := make([]kvstore.Write, count), make([]kvstore.Read, count)
	for i := range count {
		writes[i] = kvstore.Write{Key: fmt.Sprint(i), Value: value(i)}
		reads[i].Key = fmt.Sprint(i)
		if i%2 == 0 {
			reads[i].Dst = make([]byte, len(writes[i].Value))
		}
	}
	writes[600].Options = []kvstore.WriteOption{kvstore.IfGeneration(kvstore.Generation{1})}
	writes[900].Key = strings.Repeat("k", kvstore.MaxKeySize+1)
	reads[1001].Options = []kvstore.ReadOption{kvstore.From(1 << 30)}
	writeErrs := map[int]error{600: kvstore.ErrConflict, 900: kvstore.ErrTooLarge}
	readErrs := map[int]error{600: kvstore.ErrNotFound, 900: kvstore.ErrNotFound, 1001: kvstore.ErrOutOfRange}

	k.wantErr(k.PutBatch(k.ctx, writes), kvstore.ErrConflict)
	k.wantErr(k.GetBatch(k.ctx, reads), kvstore.ErrNotFound)
	for i, read := range reads {
		k.wantErr(writes[i].Err, writeErrs[i])
		k.wantErr(read.Err, readErrs[i])
		if read.Err == nil {
			k.wantBytes(read.Value, writes[i].Value)
			k.wantInfo(read.Info, len(read.Value), writes[i].Generation)
		}
	}
	k.wantErr(k.DeleteBatch(k.ctx, writes[:500]), nil)
	k.wantErr(k.StatBatch(k.ctx, reads[:600]), kvstore.ErrNotFound)
	for i, read := range reads[:600] {
		k.wantBytes(read.Value, nil)
		if i < 500 {
			k.wantErr(read.Err, kvstore.ErrNotFound)
		} else {
			k.wantInfo(read.Info, len(writes[i].Value), writes[i].Generation)
		}
	}
	k.wantErr(errors.Join(k.GetBatch(k.ctx, nil), k.PutBatch(k.ctx, nil)), nil)
}

// checkBatchOrder checks that writes to one key in a batch are applied in order, even if small and large values travel
// differently.
func checkBatchOrder(k *checker) {
	small, large := random(0, 10), random(0, 1<<20)
	ifAbsent := []kvstore.WriteOption{kvstore.IfAbsent()}
	batch := []kvstore.Write{
		{Key: "a", Value: large}, {Key: "a", Value: small},
		{Key: "b", Value: small}, {Key: "b", Value: large},
		{Key: "c", Value: large, Options: ifAbsent}, {Key: "c", Value: large, Options: ifAbsent},
	}
	k.wantErr(k.PutBatch(k.ctx, batch), kvstore.ErrConflict)
	k.wantErr(batch[5].Err, kvstore.ErrConflict)
	k.wantValue("a", small, batch[1].Generation)
	k.wantValue("b", large, batch[3].Generation)
	k.wantValue("c", large, batch[4].Generation)
}
