package tests

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"unicode"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/access"
	"github.com/remotedram/remotedram/internal/testbed"
	"github.com/remotedram/remotedram/kvstore"
)

// output runs rdram, and returns all that it prints.
func output(t *testing.T, args ...string) (string, error) {
	command := exec.Command(testbed.Program(t, "rdram"), args...)
	command.Env = append(os.Environ(), "GORACE=atexit_sleep_ms=0")
	text, err := command.CombinedOutput()
	return string(text), err
}

func TestNoSecretOrControlCharacterGetsOut(t *testing.T) {
	const nasty = "\x1b[2J\u009b1m\x07\r\nlevel=ERROR \x7f\xff\u202e"
	for _, format := range []string{"text", "json"} {
		s := testbed.NewSecrets(t)
		team, wrong := s.Add("team", access.ReadWrite, nasty), s.With("a-token-that-nobody-has")
		node := testbed.Shm.Serve(t, "--secrets", s.Dir, "--log-level=debug", "--log-format", format, "--pprof")
		t.Setenv("RDRAM_ADDR", node.Addr)
		t.Setenv("RDRAM_TLS_CA", team.CAFile)
		t.Setenv("RDRAM_TOKEN", s.Admin().Token)
		var shown strings.Builder
		run := func(args ...string) {
			text, _ := output(t, args...)
			shown.WriteString(text)
		}
		c, err := client.Dial(t.Context(), node.Addr, client.WithCredentials(team))
		must(t, err)
		_, err = c.Put(t.Context(), "x"+nasty, nil)
		wantError(t, err, kvstore.ErrDenied)
		put(t, c, nasty, 1, 100)
		_, err = c.Reserve(t.Context(), nasty, 100)
		must(t, err)
		_, err = client.Dial(t.Context(), node.Addr, client.WithCredentials(wrong))
		wantError(t, err, kvstore.ErrDenied)
		shown.WriteString(err.Error())
		run("policy", "set", nasty, "--quota=1MiB")
		for _, line := range []string{"status -v", "status --json", "doctor", "policy", "ls", "serve --help"} {
			run(strings.Fields(line)...)
		}
		run("get", "none"+nasty)
		for _, page := range []string{"/metrics", "/debug/pprof/goroutine?debug=2"} {
			_, text := testbed.Page(t, nil, s.Admin(), node.Addr, page)
			shown.WriteString(text)
		}

		// SIGHUP, with a secret in the wrong column and then with the team's line gone.
		tokens := s.Read(access.TokensFile)
		for _, step := range [][2]string{{"a " + wrong.Token + " admin", "could not reload"}, {regexp.MustCompile(`(?m)^team .*`).ReplaceAllString(tokens, ""), "was revoked"}} {
			must(t, os.WriteFile(s.Path(access.TokensFile), []byte(step[0]), 0o600))
			node.Signal(syscall.SIGHUP)
			testbed.Await(t, step[1], func() bool { return strings.Contains(node.Log(), step[1]) })
		}
		must(t, c.Close())
		for line := range strings.Lines(node.Log()) {
			if format == "json" && !json.Valid([]byte(line)) || format == "text" && !strings.HasPrefix(line, "time=") {
				t.Errorf("the log has the line %q", line)
			}
		}
		all := shown.String() + node.Log()
		for _, want := range []string{"token team", "remotedram_prefix_quota_bytes{prefix=", "may use only keys"} {
			if !strings.Contains(all, want) {
				t.Errorf("nothing says %q:\n%s", want, all)
			}
		}
		for _, secret := range []string{team.Token, wrong.Token, s.Admin().Token, s.Read(access.ClusterKeyFile), strings.Split(s.Read(access.NodeKeyFile), "\n")[2]} {
			if strings.Contains(all, secret) {
				t.Errorf("%s got out", secret)
			}
		}
		if i := strings.IndexFunc(all, func(r rune) bool { return !unicode.IsPrint(r) && r != '\n' && r != '\t' }); i >= 0 {
			t.Errorf("a control character got out: %q", all[max(i-100, 0):i+1])
		}
	}
}

func TestFilesFromAnyEditorWork(t *testing.T) {
	s := testbed.NewSecrets(t)
	team := s.Add("team", access.ReadWrite, "team/")
	// The first node reads the secrets while they are clean, so both must come to the same key.
	first := testbed.Shm.Serve(t, "--secrets", s.Dir, "--bootstrap-expect=2", "--partitions=8")
	files := map[string]string{
		"team.token": team.Token, "hosts": "# the nodes\n" + first.Addr + " slots=4",
		"config": fmt.Sprintf("secrets: %s\njoin-file: %s\naddr-file: %[2]s\ntls-ca: %s\ntoken-file: %s\npartitions: 8\nput:\n  if-absent: true", s.Dir, s.Path("hosts"), team.CAFile, s.Path("team.token")),
	}
	for _, name := range []string{access.TokensFile, access.ClusterKeyFile, access.CAFile, access.NodeCertFile, access.NodeKeyFile} {
		files[name] = s.Read(name)
	}
	for name, text := range files {
		separator := " \t\r\n\r\n"
		must(t, os.WriteFile(s.Path(name), []byte("\ufeff"+strings.ReplaceAll(text, "\n", separator)+separator), 0o600))
	}
	second := testbed.Shm.Serve(t, "--config", s.Path("config"))
	t.Setenv("RDRAM_CONFIG", s.Path("config"))
	testbed.Await(t, "the cluster", func() bool { _, err := output(t, "status"); return err == nil })
	for _, step := range [][3]string{{first.Addr, "team/k", ""}, {second.Addr, "team/k", "condition failed"}, {second.Addr, "team", "access denied"}} {
		if text, err := output(t, "put", "--addr", step[0], step[1], filepath.Join(s.Dir, "hosts")); (err == nil) != (step[2] == "") || !strings.Contains(text, step[2]) {
			t.Errorf("%q gave %v: %s", step, err, text)
		}
	}
}
