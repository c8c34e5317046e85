// Package doctor finds what would make a node fail or run slowly, on this host and between it and a cluster. It changes nothing.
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

// Finding is the result of one check. All but those that are [OK] have a fix.
type Finding struct {
	Check string `json:"check"`
	Level Level  `json:"level"`
	Text  string `json:"text"`
	Fix   string `json:"fix"`
}

// findings gathers those of one check.
type findings struct {
	check string
	all   []Finding
}

func (f *findings) ok(format string, args ...any) { f.add(OK, "", format, args...) }

func (f *findings) add(level Level, fix, format string, args ...any) {
	f.all = append(f.all, Finding{f.check, level, fmt.Sprintf(format, args...), fix})
}
