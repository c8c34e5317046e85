package versions_test

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sync/errgroup"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/base/parse"
	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/kvstore/kvstoretest"
	"github.com/remotedram/remotedram/proto"
	"github.com/remotedram/remotedram/server"
	"github.com/remotedram/remotedram/versions"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var must, wantError = testutil.Must, testutil.WantError

const name = "name"

func start(t *testing.T, config server.Config) (*client.Client, string) {
	config.Memory = 32 << 20
	address := testutil.Shm.Start(t, config).Addr()
	return testutil.Shm.Dial(t, address), address
}

func begin(t *testing.T, c *client.Client) *versions.Transaction {
	t.Helper()
	tx, err := versions.Begin(t.Context(), c, name, versions.BeginOptions{})
	must(t, err)
	t.Cleanup(tx.Abort)
	return tx
}

func open(t *testing.T, c *client.Client, which versions.Selector) *versions.Snapshot {
	t.Helper()
	s, err := versions.Open(t.Context(), c, name, which)
	must(t, err)
	t.Cleanup(func() { must(t, s.Close()) })
	return s
}

func put(t *testing.T, tx *versions.Transaction, key string, id uint64, size int) {
	t.Helper()
	_, err := tx.Put(t.Context(), key, pattern.New(id, size))
	must(t, err)
}

// commit makes a version in which one key has a new value.
func commit(t *testing.T, c *client.Client, key string, id uint64, size int, options versions.CommitOptions) {
	t.Helper()
	tx := begin(t, c)
	put(t, tx, key, id, size)
	_, err := tx.Commit(t.Context(), options)
	must(t, err)
}

// wantKeys checks all keys of a version, by the ids of their values.
func wantKeys(t *testing.T, r *versions.Reader, want map[string]uint64) {
	t.Helper()
	var batch []kvstore.Read
	for entry, err := range request.Entries(t.Context(), r, kvstore.Query{}) {
		must(t, err)
		batch = append(batch, kvstore.Read{Key: entry.Key})
	}
	must(t, r.GetBatch(t.Context(), batch))
	got := map[string]uint64{}
	for _, read := range batch {
		got[read.Key] = pattern.Identify(read.Value)
	}
	inOrder := slices.IsSortedFunc(batch, func(a, b kvstore.Read) int { return strings.Compare(a.Key, b.Key) })
	if !maps.Equal(got, want) || len(batch) != len(want) || !inOrder {
		t.Fatalf("the version has %d keys, want %d: %.20v", len(batch), len(want), got)
	}
}

func wantNumbers(t *testing.T, c *client.Client, want ...uint64) {
	t.Helper()
	all, err := versions.List(t.Context(), c, name)
	must(t, err)
	if !slices.EqualFunc(all, want, func(v versions.Version, number uint64) bool { return v.Number == number }) {
		t.Fatalf("the versions are %+v, want %v", all, want)
	}
}

func awaitNoHiddenKeys(t *testing.T, c *client.Client) {
	t.Helper()
	testutil.Await(t, "the collector", func() bool { return len(testutil.HiddenKeys(t, c)) == 0 })
}

func TestATransactionConformsLikeAClient(t *testing.T) {
	c, _ := start(t, server.Config{})
	kvstoretest.Run(t, begin(t, c))
}

func TestVersionsMatchAModel(t *testing.T) {
	c, _ := start(t, server.Config{})
	ctx, random := t.Context(), rand.New(rand.NewPCG(testutil.Seed(t), 0))
	// The long keys make a tree of several levels out of few keys.
	randomKey := func() string {
		n := random.IntN(2000)
		return fmt.Sprintf("%04d", n) + strings.Repeat("k", []int{0, 0, 300, kvstore.MaxKeySize - 4}[n%4])
	}
	model, id := map[string]uint64{}, uint64(1)
	snapshots := map[*versions.Snapshot]map[string]uint64{}
	for round := range testutil.Repeats(25, 200) {
		tx := begin(t, c)
		for range []int{0, 1, 5, 400}[random.IntN(4)] {
			key := randomKey()
			id++
			switch n := random.IntN(1000); {
			case n < 750:
				put(t, tx, key, id, []int{16, 128, 129, 2000}[random.IntN(4)])
				model[key] = id
			case n < 994:
				must(t, tx.Delete(ctx, key))
				delete(model, key)
			case n < 999:
				end := randomKey()
				must(t, tx.DeleteRange(ctx, key, end))
				maps.DeleteFunc(model, func(other string, _ uint64) bool { return other >= key && other < end })
			default:
				must(t, tx.DeleteRange(ctx, "", ""))
				clear(model)
			}
		}
		wantKeys(t, &tx.Reader, model)
		v, err := tx.Commit(ctx, versions.CommitOptions{Keep: 1})
		must(t, err)
		if v.Number != uint64(round+1) || v.Keys != int64(len(model)) {
			t.Fatalf("the commit made %+v, of %d keys", v, len(model))
		}
		if round%8 == 0 {
			snapshots[open(t, c, versions.Selector{})] = maps.Clone(model)
		}
	}
	must(t, c.Delete(ctx, name))
	for s, keys := range snapshots {
		wantKeys(t, &s.Reader, keys)
		must(t, s.Close())
	}
	awaitNoHiddenKeys(t, c)
}

func TestRacingTransactionsLoseNoUpdateAndReadersSeeNoMix(t *testing.T) {
	c, _ := start(t, server.Config{})
	const writers, each = 3, 15
	ctx := t.Context()
	countOf := func(r *versions.Reader) (uint64, error) {
		both := []kvstore.Read{{Key: "a"}, {Key: "b"}}
		if err := r.GetBatch(ctx, both); errors.Is(err, kvstore.ErrNotFound) {
			return 0, nil
		} else if err != nil || pattern.Identify(both[0].Value) != pattern.Identify(both[1].Value) {
			return 0, fmt.Errorf("the two keys differ: %w", err)
		}
		return pattern.Identify(both[0].Value), nil
	}
	increment := func() error {
		tx, err := versions.Begin(ctx, c, name, versions.BeginOptions{})
		if err != nil {
			return err
		}
		defer tx.Abort()
		count, err := countOf(&tx.Reader)
		value := pattern.New(count+1, 5000)
		if err := errors.Join(err, tx.PutBatch(ctx, []kvstore.Write{{Key: "a", Value: value}, {Key: "b", Value: value}})); err != nil {
			return err
		}
		_, err = tx.Commit(ctx, versions.CommitOptions{Keep: 1})
		return err
	}
	group, writing := errgroup.WithContext(ctx)
	for range writers {
		group.Go(func() error {
			for done := 0; done < each; {
				if err := increment(); err == nil {
					done++
				} else if !errors.Is(err, kvstore.ErrConflict) {
					return err
				}
			}
			return nil
		})
	}
	for seen := uint64(0); seen < writers*each; {
		if _, err := versions.Wait(writing, c, name, seen); err != nil {
			t.Fatal(errors.Join(err, group.Wait()))
		}
		s := open(t, c, versions.Selector{})
		count, err := countOf(&s.Reader)
		if err != nil || count != s.Version().Number || count <= seen {
			t.Fatalf("after %d, version %d has the count %d: %v", seen, s.Version().Number, count, err)
		}
		must(t, s.Close())
		seen = count
	}
	must(t, group.Wait())
}

func TestANameKeepsItsLastVersionsAndTheTaggedOnes(t *testing.T) {
	c, _ := start(t, server.Config{})
	ctx := t.Context()
	commit(t, c, "shared", 9, 1<<20, versions.CommitOptions{Tags: []string{"first"}, Meta: []byte("message")})
	for id := uint64(2); id <= 6; id++ {
		commit(t, c, "changed", id, 100_000, versions.CommitOptions{})
	}
	wantNumbers(t, c, 1, 4, 5, 6)
	if size := testutil.HiddenBytes(t, c); size > 1<<20+300_000+2000 {
		t.Errorf("the versions take %d bytes", size)
	}
	first := open(t, c, versions.Selector{Tag: "first"})
	wantKeys(t, &first.Reader, map[string]uint64{"shared": 9})
	if v := first.Version(); string(v.Meta) != "message" || v.Bytes != 1<<20 {
		t.Errorf("the version is %+v", v)
	}
	_, err := versions.Open(ctx, c, name, versions.Selector{Number: 2})
	wantError(t, err, kvstore.ErrNotFound)

	// A change of tags is no conflict, and a tag that is taken leaves the transaction open.
	tx := begin(t, c)
	must(t, versions.Tag(ctx, c, name, versions.Selector{Number: 4}, "good"))
	_, err = tx.Commit(ctx, versions.CommitOptions{Tags: []string{"good"}})
	wantError(t, err, parse.ErrInvalid)
	_, err = tx.Commit(ctx, versions.CommitOptions{})
	must(t, errors.Join(err, versions.Keep(ctx, c, name, 1), versions.Untag(ctx, c, name, "first")))
	wantNumbers(t, c, 4, 7)

	must(t, versions.Copy(ctx, c, name, "copy"))
	must(t, c.Delete(ctx, name))
	must(t, versions.Copy(ctx, c, "copy", name))
	wantNumbers(t, c, 4, 7)
	wantKeys(t, &open(t, c, versions.Selector{Tag: "good"}).Reader, map[string]uint64{"shared": 9, "changed": 4})
}

func TestTheLongestNameHasVersionsOfManyPages(t *testing.T) {
	c := testutil.TCP.Dial(t, testutil.TCP.Start(t, server.Config{Memory: 32 << 20}).Addr())
	longest := strings.Repeat("n", kvstore.MaxKeySize)
	for id := uint64(1); id <= 2; id++ {
		tx, err := versions.Begin(t.Context(), c, longest, versions.BeginOptions{})
		must(t, err)
		for i := range 500 {
			put(t, tx, fmt.Sprint(i), id, 100)
		}
		_, err = tx.Commit(t.Context(), versions.CommitOptions{})
		must(t, err)
	}
	must(t, c.Delete(t.Context(), longest))
	awaitNoHiddenKeys(t, c)
}

func TestASnapshotOfAFullNodeCanBeReopenedAfterItsVersionIsDropped(t *testing.T) {
	c, _ := start(t, server.Config{})
	commit(t, c, "k", 1, 5000, versions.CommitOptions{})
	testutil.Fill(t, c, "filler")
	first := open(t, c, versions.Selector{})
	must(t, c.Delete(t.Context(), name))
	testutil.Fill(t, c, "more")
	second, err := versions.Reopen(t.Context(), c, name, first.Ticket())
	must(t, err)
	_, err = versions.Reopen(t.Context(), c, "another", first.Ticket())
	wantError(t, err, kvstore.ErrNotFound)
	must(t, first.Close())
	must(t, compound.Sweep(t.Context(), c.Stored(), name))
	wantKeys(t, &second.Reader, map[string]uint64{"k": 1})
	must(t, second.Close())
	_, err = versions.Reopen(t.Context(), c, name, first.Ticket())
	wantError(t, err, kvstore.ErrNotFound)
}

func TestATransactionOutlastsItsLeaseTimeOnAFullNode(t *testing.T) {
	c, _ := start(t, server.Config{Lease: 500 * time.Millisecond})
	tx := begin(t, c)
	put(t, tx, "k", 1, 5000)
	testutil.Fill(t, c, "filler")
	time.Sleep(12 * time.Second) // A transaction's lease lasts for twenty of the node's.
	must(t, c.DeleteRange(t.Context(), "filler", "fillet"))
	_, err := tx.Commit(t.Context(), versions.CommitOptions{})
	must(t, err)
	wantKeys(t, &open(t, c, versions.Selector{}).Reader, map[string]uint64{"k": 1})
}

func TestANameIsNoValueAndAValueIsNoName(t *testing.T) {
	c, _ := start(t, server.Config{})
	commit(t, c, "k", 1, 1000, versions.CommitOptions{})
	_, _, getErr := c.Get(t.Context(), name)
	_, _, viewErr := c.View(t.Context(), name)
	_, _, readErr := c.NewReader(t.Context(), name)
	_, err := c.Put(t.Context(), "plain", nil)
	must(t, err)
	_, beginErr := versions.Begin(t.Context(), c, "plain", versions.BeginOptions{})
	_, ttlErr := begin(t, c).Put(t.Context(), "k", nil, kvstore.TTL(1))
	for _, err := range []error{getErr, viewErr, readErr, beginErr, ttlErr} {
		wantError(t, err, errors.ErrUnsupported)
	}
	page, err := c.List(t.Context(), kvstore.Query{Prefix: name})
	if err != nil || len(page.Entries) != 1 || !page.Entries[0].Info.Versioned || page.Entries[0].Info.Size != 1000 {
		t.Errorf("the listing is %+v: %v", page, err)
	}
}

func TestATransactionLosesToADeleteOfItsName(t *testing.T) {
	c, _ := start(t, server.Config{})
	commit(t, c, "old", 1, 1000, versions.CommitOptions{})
	tx := begin(t, c)
	must(t, c.Delete(t.Context(), name))
	commit(t, c, "new", 2, 1000, versions.CommitOptions{})
	wantKeys(t, &tx.Reader, map[string]uint64{"old": 1})
	_, err := tx.Commit(t.Context(), versions.CommitOptions{})
	wantError(t, err, kvstore.ErrConflict)
}

func TestSeveralWritersShareATransaction(t *testing.T) {
	c, _ := start(t, server.Config{})
	ctx, tx := t.Context(), begin(t, c)
	handOver := func(key string, id uint64) []byte {
		joined, err := versions.Join(ctx, c, name, tx.ID())
		must(t, err)
		put(t, joined, key, id, 50_000)
		_, err = joined.Commit(ctx, versions.CommitOptions{})
		wantError(t, err, errors.ErrUnsupported)
		changes, err := joined.HandOver()
		must(t, err)
		return changes
	}
	first := handOver("a", 1)
	must(t, errors.Join(tx.Merge(first), tx.Merge(handOver("b", 2)), tx.Merge(first)))
	wantError(t, tx.Merge(handOver("a", 3)), kvstore.ErrConflict)
	wantError(t, tx.Merge(first[:len(first)-1]), parse.ErrInvalid)
	wantError(t, begin(t, c).Merge(first), kvstore.ErrConflict)
	_, err := tx.Commit(ctx, versions.CommitOptions{})
	must(t, err)
	wantKeys(t, &open(t, c, versions.Selector{}).Reader, map[string]uint64{"a": 1, "b": 2})
	_, err = versions.Join(ctx, c, name, tx.ID())
	wantError(t, err, kvstore.ErrConflict)
	testutil.Await(t, "the value that was not merged to go", func() bool { return testutil.HiddenBytes(t, c) < 110_000 })
}

func TestStatusShowsWhatIsStagedUntilItsTransactionIsAborted(t *testing.T) {
	c, address := start(t, server.Config{})
	tx := begin(t, c)
	put(t, tx, "k", 1, 70_000)
	put(t, tx, "k", 2, 50_000)
	testutil.AwaitCluster(t, address, func(s *proto.StatusResponse) bool { return s.GetCluster().GetStagedBytes() == 50_000 })
	all, err := versions.Transactions(t.Context(), c, "na")
	if err != nil || !slices.Equal(all, []versions.OpenTransaction{{Name: name, ID: tx.ID()}}) {
		t.Fatalf("the open transactions are %v: %v", all, err)
	}
	must(t, versions.Abort(t.Context(), c, name, tx.ID()))
	_, err = tx.Commit(t.Context(), versions.CommitOptions{})
	wantError(t, err, kvstore.ErrConflict)
	awaitNoHiddenKeys(t, c)
	testutil.AwaitCluster(t, address, func(s *proto.StatusResponse) bool { return s.GetCluster().GetStagedBytes() == 0 })
}

func TestClosingAClientEndsWhatItHasOpen(t *testing.T) {
	c, address := start(t, server.Config{})
	commit(t, c, "k", 1, 1000, versions.CommitOptions{})
	other := testutil.Shm.Dial(t, address)
	s, tx := open(t, other, versions.Selector{}), begin(t, other)
	must(t, errors.Join(other.Close(), c.Delete(t.Context(), name)))
	if left := testutil.HiddenKeys(t, c); len(left) > 0 {
		t.Errorf("%d hidden keys are left", len(left))
	}
	_, statErr := s.Stat(t.Context(), "k")
	_, commitErr := tx.Commit(t.Context(), versions.CommitOptions{})
	wantError(t, statErr, kvstore.ErrClosed)
	wantError(t, commitErr, kvstore.ErrClosed)
}

func TestACacheEvictsOnlyTheVersionsThatAllowIt(t *testing.T) {
	c, _ := start(t, server.Config{Mode: "cache"})
	commit(t, c, "k", 1, 4<<20, versions.CommitOptions{})
	lossy, err := versions.Begin(t.Context(), c, "lossy", versions.BeginOptions{AllowLoss: true})
	must(t, err)
	defer lossy.Abort()
	put(t, lossy, "k", 2, 20<<20)
	_, err = c.Put(t.Context(), "crowd", make([]byte, 20<<20))
	must(t, err)
	wantKeys(t, &open(t, c, versions.Selector{}).Reader, map[string]uint64{"k": 1})
	_, _, err = lossy.Get(t.Context(), "k")
	wantError(t, err, kvstore.ErrDataLost)
}

func TestReadersSpreadOverTheReplicas(t *testing.T) {
	testutil.Run(t, func(t *testing.T, path testutil.Path) {
		nodes := path.StartCluster(t, 2, server.Config{Memory: 8 << 20, Replicas: 2, Partitions: 16, Lease: 30 * time.Second})
		c := path.Dial(t, nodes[0].Addr())
		commit(t, c, "k", 1, 10_000, versions.CommitOptions{})
		s := open(t, c, versions.Selector{})
		reads := func(node *server.Node) float64 {
			_, page := testutil.Page(t, nil, client.Credentials{}, node.Addr(), "/metrics")
			return testutil.Metric(t, page, "remotedram_reads_total")
		}
		before := []float64{reads(nodes[0]), reads(nodes[1])}
		const count = 400
		for range count {
			wantKeys(t, &s.Reader, map[string]uint64{"k": 1})
		}
		// A node counts only the reads that ask it. On a one-sided path a backup must not need that either.
		for i, node := range nodes {
			if served := reads(node) - before[i]; (served > count/4) == path.OneSided {
				t.Errorf("node %d has served %v of %d reads of one piece", i, served, count)
			}
		}
	}, testutil.Shm, testutil.TCP, testutil.RDMA)
}
