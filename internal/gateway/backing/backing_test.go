package backing

import (
	"testing"
	"time"

	"github.com/remotedram/remotedram/internal/protocol/object"
	"github.com/remotedram/remotedram/internal/testutil/buckets"
)

func TestAMoverForgetsOnlyTheBucketsThatItNoLongerUses(t *testing.T) {
	m := NewMover(1<<20, nil)
	open := func(u object.URL) {
		if _, err := m.open(t.Context(), u); err != nil {
			t.Fatal(err)
		}
	}
	used, unused, added := buckets.GCS(t).URL(""), buckets.GCS(t).URL(""), buckets.GCS(t).URL("")
	open(used)
	open(unused)
	for _, b := range m.buckets {
		b.usedAt = b.usedAt.Add(-bucketIdleTime - time.Second)
	}
	open(used)
	open(added)
	if len(m.buckets) != 2 || m.buckets[used] == nil || m.buckets[added] == nil {
		t.Errorf("the open buckets are %v", m.buckets)
	}
}
