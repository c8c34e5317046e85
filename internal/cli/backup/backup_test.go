package backup

import (
	"bytes"
	"strings"
	"testing"

	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/internal/testutil/pattern"
	"github.com/remotedram/remotedram/server"
)

func TestEveryFlippedBitAndEveryCutIsNoticed(t *testing.T) {
	c := testutil.GRPC.Dial(t, testutil.GRPC.Start(t, server.Config{Memory: 2 << 20}).Addr())
	for _, key := range []string{"a/1", "a/2", "b"} {
		_, err := c.Put(t.Context(), key, pattern.New(1, 20))
		testutil.Must(t, err)
	}
	var saved bytes.Buffer
	_, err := Save(t.Context(), c, "a/", &saved, false)
	testutil.Must(t, err)
	if totals, err := Verify(bytes.NewReader(saved.Bytes())); err != nil || totals != (Totals{Keys: 2, Bytes: 40}) {
		t.Fatalf("the backup has %+v: %v", totals, err)
	}
	for at := range saved.Len() {
		flipped := bytes.Clone(saved.Bytes())
		flipped[at] ^= 1 << (at % 8)
		for _, damaged := range [][]byte{flipped, saved.Bytes()[:at], append(bytes.Clone(saved.Bytes()), saved.Bytes()[:at+1]...)} {
			if _, err := Verify(bytes.NewReader(damaged)); err == nil {
				t.Fatalf("damage at byte %d passed", at)
			}
		}
	}
	newer := bytes.Clone(saved.Bytes())
	newer[len(magic)] = formatWithVersions + 1
	if _, err := Verify(bytes.NewReader(newer)); err == nil || !strings.Contains(err.Error(), "upgrade") {
		t.Errorf("a newer format gave %v", err)
	}
}
