//go:build !planted_unvalidated

package lookup

const validate = true
