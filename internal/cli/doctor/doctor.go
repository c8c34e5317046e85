// Package doctor has the checks of `rdram doctor`. They find what would make a node fail or run slowly, on this host
// ([Host], [CheckAccelerators]) and between this host and a cluster ([CheckCluster]). [Fabric] also
// moves data between this host and one node.
//
// No check changes anything but its own keys. It reports a problem as a [Finding] with a fix, never as an error. The
// package has no locks: checks that run concurrently each collect their own findings.
package doctor

import "fmt"

// Level is how much a finding matters.
type Level string

// A warning costs speed or safety, and a failure keeps something from working.
const (
	OK      Level = "ok"
	Warning Level = "warn"
	Failure Level = "fail"
)

// Finding is the result of one check. It has a Fix unless its level is [OK].
type Finding struct {
	Check string `json:"check"`
	Level Level  `json:"level"`
	Text  string `json:"text"`
	Fix   string `json:"fix"`
}

// findings collects findings in order. Each is labelled with the current value of check.
type findings struct {
	check string
	all   []Finding
}

func (f *findings) ok(format string, args ...any) { f.add(OK, "", format, args...) }

func (f *findings) add(level Level, fix, format string, args ...any) {
	f.all = append(f.all, Finding{f.check, level, fmt.Sprintf(format, args...), fix})
}
