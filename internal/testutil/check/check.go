// Package check has checks for tests. It imports nothing of the product, so the packages that testutil imports can use it too.
package check

import "testing"

// Must ends the test on an error.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
