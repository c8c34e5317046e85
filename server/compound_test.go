package server_test

import (
	"errors"
	"io"
	"testing"
	"time"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/compound"
	"github.com/remotedram/remotedram/internal/protocol/hidden"
	"github.com/remotedram/remotedram/internal/protocol/request"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/server"
	"github.com/remotedram/remotedram/versions"
)

func TestLimitedTokensUseStripedValuesAndVersions(t *testing.T) {
	s, ctx := startSecured(t, testutil.TCP, server.Config{}), t.Context()
	own, reader, other := s.mustDial(t, "own", client.WithStripesAbove(16<<10)), s.mustDial(t, "reader"), s.mustDial(t, "other")
	_, err := own.Put(ctx, "ours/striped", pattern.New(1, 100_000))
	must(t, err)
	tx, err := versions.Begin(ctx, own, "ours/name", versions.BeginOptions{})
	must(t, err)
	_, err = tx.Put(ctx, "k", pattern.New(2, 100_000))
	must(t, err)
	_, err = tx.Commit(ctx, versions.CommitOptions{})
	must(t, err)

	// A reader's lease keeps what it has open, although it may write nothing else.
	stream, _, err := reader.NewReader(ctx, "ours/striped")
	must(t, err)
	defer stream.Close()
	snapshot, err := versions.Open(ctx, reader, "ours/name", versions.Selector{})
	must(t, err)
	defer snapshot.Close()
	_, openErr := versions.Open(ctx, other, "ours/name", versions.Selector{})
	_, beginErr := versions.Begin(ctx, reader, "ours/name", versions.BeginOptions{})
	_, listErr := versions.Transactions(ctx, reader, "")
	for _, err := range []error{openErr, beginErr, listErr, versions.Keep(ctx, reader, "ours/name", 1)} {
		testutil.WantError(t, err, kvstore.ErrDenied)
	}
	must(t, own.DeleteRange(ctx, "ours/", "ours0"))
	striped, streamErr := io.ReadAll(stream)
	versioned, _, getErr := snapshot.Get(ctx, "k")
	if err := errors.Join(streamErr, getErr); err != nil || pattern.Identify(striped) != 1 || pattern.Identify(versioned) != 2 {
		t.Fatalf("the reader has lost its values: %v", err)
	}
}

func TestAReadOnlyTokenCannotStoreDataAsLeases(t *testing.T) {
	reader := startSecured(t, testutil.TCP, server.Config{}).mustDial(t, "reader").Stored()
	lease := func(ttl time.Duration, value string) error {
		key := hidden.Name{Kind: hidden.ReaderLease, ID: hidden.NewID()}.Key("k")
		options := request.WriteOptions{TTL: ttl, Meta: make([]byte, kvstore.MaxMetaSize)}
		return reader.Write(t.Context(), []compound.Write{{Key: key, Options: options, Parts: [][]byte{[]byte(value)}}})
	}
	for _, err := range []error{lease(time.Minute, "value"), lease(0, ""), lease(kvstore.Forever, "")} {
		testutil.WantError(t, err, kvstore.ErrDenied)
	}
	var err error
	for count := 0; count < 200 && err == nil; count++ {
		err = lease(request.MaxLeaseTime, "")
	}
	testutil.WantError(t, err, kvstore.ErrFull)
}
