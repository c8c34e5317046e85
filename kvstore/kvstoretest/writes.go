package kvstoretest

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"strings"
	"sync"

	"github.com/remotedram/remotedram/kvstore"
)

func checkWriteConditions(k *checker) {
	refused := func(value []byte, condition kvstore.WriteOption) {
		k.Helper()
		_, err := k.Put(k.ctx, "k", value, condition)
		k.is(err, kvstore.ErrConflict)
		k.is(k.Delete(k.ctx, "k", condition), kvstore.ErrConflict)
	}
	for _, size := range typicalSizes {
		a, b := random(1, size), random(2, size)
		refused(a, kvstore.IfGeneration(kvstore.Generation{}))
		k.is(k.Delete(k.ctx, "k", kvstore.IfAbsent()), nil)
		first := k.put("k", a, kvstore.IfAbsent())
		refused(b, kvstore.IfAbsent())
		refused(b, kvstore.IfGeneration(kvstore.Generation{}))
		k.holds("k", a, first)

		second := k.put("k", a, kvstore.IfGeneration(first))
		refused(b, kvstore.IfGeneration(first))
		k.is(k.Delete(k.ctx, "k", kvstore.IfGeneration(second)), nil)
		refused(b, kvstore.IfGeneration(second))
		k.lacks("k")

		// The same bytes under the same key are still another write.
		k.put("k", a)
		refused(b, kvstore.IfGeneration(first))
		refused(b, kvstore.IfGeneration(second))
		k.is(k.Delete(k.ctx, "k"), nil)
	}
}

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
				if _, err = k.Put(k.ctx, "counter", value, kvstore.IfGeneration(info.Generation)); !errors.Is(err, kvstore.ErrConflict) {
					return err
				}
			}
			return kvstore.ErrConflict
		}
		var wg sync.WaitGroup
		for range writers {
			wg.Go(func() {
				for range increments {
					if err := increment(); err != nil {
						k.Error(err)
					}
				}
			})
		}
		wg.Wait()
		got, _, err := k.Get(k.ctx, "counter", kvstore.Suffix(8))
		k.is(err, nil)
		k.same(got, binary.BigEndian.AppendUint64(nil, writers*increments))
	}
}

func checkLimits(k *checker) {
	long := strings.Repeat("k", kvstore.MaxKeySize+1)
	_, putErr := k.Put(k.ctx, long, nil)
	_, _, getErr := k.Get(k.ctx, long)
	_, metaErr := k.Put(k.ctx, "k", nil, kvstore.Meta(make([]byte, kvstore.MaxMetaSize+1)))
	_, listErr := k.List(k.ctx, kvstore.Query{Prefix: long + long})
	huge, megabyte := make([][]byte, 1024), make([]byte, 1<<20)
	for i := range huge {
		huge[i] = megabyte
	}
	_, valueErr := k.PutParts(k.ctx, "k", huge)
	for _, err := range []error{putErr, getErr, k.Delete(k.ctx, long), metaErr, listErr, k.DeleteRange(k.ctx, long+long, ""), valueErr} {
		if k.is(err, kvstore.ErrTooLarge); !strings.Contains(err.Error(), "limit") {
			k.Errorf("error %q does not name the limit", err)
		}
	}
	k.lacks("k")
}

func checkFull(k *checker) {
	value := random(0, 4<<20)
	var generations []kvstore.Generation
	var err error
	for i := 0; err == nil && i < 100; i++ {
		var generation kvstore.Generation
		value[0] = byte(i)
		if generation, err = k.Put(k.ctx, fmt.Sprint(i), value); err == nil {
			generations = append(generations, generation)
		}
	}
	k.is(err, kvstore.ErrFull)
	k.lacks(fmt.Sprint(len(generations)))
	for i, generation := range generations {
		value[0] = byte(i)
		k.holds(fmt.Sprint(i), value, generation)
	}
	// Two holes serve one value of their joint size.
	k.is(errors.Join(k.Delete(k.ctx, "1"), k.Delete(k.ctx, "4")), nil)
	double := random(1, 8<<20)
	k.holds("double", double, k.put("double", double))

	// Room for one more value is enough to replace them all in one batch.
	k.is(k.Delete(k.ctx, "0"), nil)
	batch := []kvstore.Write{{Key: "2", Value: value}, {Key: "3", Value: value}, {Key: "5", Value: value}}
	k.is(k.PutBatch(k.ctx, batch), nil)
	k.holds("5", value, batch[2].Generation)
}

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
			if k.is(err, context.Canceled); errors.Is(err, kvstore.ErrOutcomeUnknown) {
				k.Errorf("a call that was never sent gave %v", err)
			}
		}
		k.holds("k", random(0, size), generation)
	}
}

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
		if reads[i].Key = fmt.Sprint(i); i%2 == 0 {
			reads[i].Dst = make([]byte, len(writes[i].Value))
		}
	}
	writes[600].Options = []kvstore.WriteOption{kvstore.IfGeneration(kvstore.Generation{1})}
	writes[900].Key = strings.Repeat("k", kvstore.MaxKeySize+1)
	reads[1001].Options = []kvstore.ReadOption{kvstore.From(1 << 30)}
	writeErrs := map[int]error{600: kvstore.ErrConflict, 900: kvstore.ErrTooLarge}
	readErrs := map[int]error{600: kvstore.ErrNotFound, 900: kvstore.ErrNotFound, 1001: kvstore.ErrOutOfRange}

	k.is(k.PutBatch(k.ctx, writes), kvstore.ErrConflict)
	k.is(k.GetBatch(k.ctx, reads), kvstore.ErrNotFound)
	for i, read := range reads {
		k.is(writes[i].Err, writeErrs[i])
		if k.is(read.Err, readErrs[i]); read.Err == nil {
			k.same(read.Value, writes[i].Value)
			k.describes(read.Info, len(read.Value), writes[i].Generation)
		}
	}
	k.is(k.DeleteBatch(k.ctx, writes[:500]), nil)
	k.is(k.StatBatch(k.ctx, reads[:600]), kvstore.ErrNotFound)
	for i, read := range reads[:600] {
		if k.same(read.Value, nil); i < 500 {
			k.is(read.Err, kvstore.ErrNotFound)
		} else {
			k.describes(read.Info, len(writes[i].Value), writes[i].Generation)
		}
	}
	k.is(errors.Join(k.GetBatch(k.ctx, nil), k.PutBatch(k.ctx, nil)), nil)
}

func checkBatchOrder(k *checker) {
	small, large := random(0, 10), random(0, 1<<20)
	ifAbsent := []kvstore.WriteOption{kvstore.IfAbsent()}
	batch := []kvstore.Write{
		{Key: "a", Value: large}, {Key: "a", Value: small},
		{Key: "b", Value: small}, {Key: "b", Value: large},
		{Key: "c", Value: large, Options: ifAbsent}, {Key: "c", Value: large, Options: ifAbsent},
	}
	k.is(k.PutBatch(k.ctx, batch), kvstore.ErrConflict)
	k.is(batch[5].Err, kvstore.ErrConflict)
	k.holds("a", small, batch[1].Generation)
	k.holds("b", large, batch[3].Generation)
	k.holds("c", large, batch[4].Generation)
}
