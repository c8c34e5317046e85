//go:build planted_unvalidated

package lookup

// This build believes what it reads. It exists so that the linearizability test
// can show that it notices.
const validate = false
