package tests

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"unicode"

	"golang.org/x/sys/unix"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/nodeconn/control"
	"github.com/remotedram/remotedram/internal/testutil"
	"github.com/remotedram/remotedram/kvstore"
)

// output runs rdram, and returns all that it prints.
func output(t *testing.T, args ...string) (string, error) {
	command := exec.Command(testutil.Program(t, "rdram"), args...)
	text, err := command.CombinedOutput()
	return string(text), err
}

// asNobody returns a copy of a command that runs as user 65534, which only root can do.
func asNobody(t *testing.T, command *exec.Cmd) *exec.Cmd {
	if os.Geteuid() != 0 {
		t.Skip("only root can act as another user")
	}
	// The one capability lets the user read the program, wherever it was built. It takes effect only after an exec, hence the shell.
	command = after("true", command)
	command.SysProcAttr = &syscall.SysProcAttr{
		Credential: &syscall.Credential{Uid: 65534, Gid: 65534}, AmbientCaps: []uintptr{unix.CAP_DAC_OVERRIDE},
	}
	return command
}

func TestANodeWithoutSecretsRefusesOtherUsers(t *testing.T) {
	program := testutil.Program(t, "rdram")
	nobodyRuns := func(args ...string) (string, error) {
		text, err := asNobody(t, exec.Command(program, args...)).CombinedOutput()
		return string(text), err
	}
	node := testutil.Shm.Serve(t, "--partitions=8")
	own := testutil.Shm.Dial(t, node.Addr)
	put(t, own, "k", 1, 100)
	for _, line := range []string{"get k", "get k --transport=tcp", "get k --transport=grpc", "rm k", "ls", "status"} {
		text, err := nobodyRuns(append(strings.Fields(line), "--addr", node.Addr)...)
		if err == nil || !strings.Contains(text, "does not serve user 65534; see its --allow-users") {
			t.Errorf("%s gave %v: %q", line, err, text)
		}
	}
	wantValue(t, own, "k", 1)
	wantRefusal(t, testutil.Spawn(t, asNobody(t, testutil.Shm.ServeCommand(t, "--join", node.Addr))), "--allow-users")

	shared := testutil.Shm.Serve(t, "--partitions=8", "--allow-users=65534")
	text, err := nobodyRuns("ls", "--addr", shared.Addr)
	if err != nil {
		t.Errorf("a user who is allowed got %v: %s", err, text)
	}
	// Root may use anyone's node.
	theirs := testutil.Ready(testutil.Spawn(t, asNobody(t, testutil.Shm.ServeCommand(t, "--partitions=8"))))
	put(t, testutil.Shm.Dial(t, theirs.Addr), "k", 1, 100)

	// A proxy checks the user before the method, so any gRPC call shows whom it serves.
	for users, refused := range map[string]bool{"0": true, "65534": false} {
		proxy := testutil.Ready(testutil.Spawn(t, exec.Command(program, "proxy", "--listen=0", "--addr", node.Addr, "--allow-users", users)))
		text, _ := nobodyRuns("status", "--addr", proxy.Addr)
		if strings.Contains(text, "this proxy is private") != refused || strings.Contains(text, "unknown service") == refused {
			t.Errorf("a proxy that allows user %s said %q", users, text)
		}
	}
}

// otherTCPPorts counts the sockets on which a node listens besides its one port. UCX over TCP opens one for each session.
func otherTCPPorts(t *testing.T, node testutil.Node) int {
	const state, inode, listening = 3, 9, "0A"
	own := socketsOf(node)
	table, err := os.ReadFile("/proc/net/tcp")
	must(t, err)
	ports := 0
	for line := range strings.Lines(string(table)) {
		fields := strings.Fields(line)
		if fields[state] == listening && own["socket:["+fields[inode]+"]"] {
			ports++
		}
	}
	return ports - 1
}

func TestAutoTakesTCPAndOpensNoOtherPort(t *testing.T) {
	testutil.NeedUCX(t)
	t.Run("plain", func(t *testing.T) { autoTakesTCP(t, false) })
	t.Run("TLS", func(t *testing.T) { autoTakesTCP(t, true) })
}

func autoTakesTCP(t *testing.T, withTLS bool) {
	s := testutil.NewSecrets(t)
	// A limited token gets no shared memory.
	team := s.Add("team", auth.ReadWrite, "key")
	flags := []string{"--secrets", s.Dir}
	if !withTLS {
		flags, team.CAFile = []string{"--tokens-file", s.Path(auth.TokensFile), "--cluster-key-file", s.Path(auth.ClusterKeyFile)}, ""
	}
	flags = append(flags, "--bootstrap-expect=2", "--partitions=8")
	// Nor does the second node's user, which leaves that node only TCP, as on another host.
	first := testutil.TCP.Serve(t, flags...)
	command := asNobody(t, testutil.TCP.ServeCommand(t, append(flags, "--join", first.Addr)...))
	second := testutil.Ready(testutil.Spawn(t, command))

	dial := func(credentials client.Credentials, transport string) *client.Client {
		c, err := client.Dial(t.Context(), first.Addr, client.WithCredentials(credentials), client.WithTransport(transport))
		must(t, err)
		t.Cleanup(func() { must(t, c.Close()) })
		// Some of these keys have each node as their primary, which replicates them to the other.
		for i := range 32 {
			put(t, c, key(i), 1, 100)
		}
		return c
	}
	path := dial(team, "auto").Path()
	if path.Name != "tcp" || path.Encrypted != withTLS {
		t.Errorf("the client took %v, and skipped %q", path, path.Skipped)
	}
	status, err := control.Status(testutil.As(t, team), second.Addr)
	must(t, err)
	if paths := status.GetNodes()[0].GetPeerPaths(); !slices.Equal(paths, []string{"tcp"}) {
		t.Errorf("the second node reaches the first by %v", paths)
	}
	_, err = client.Dial(t.Context(), first.Addr, client.WithCredentials(team), client.WithTransport("ucx"))
	wantError(t, err, kvstore.ErrDenied)
	ports := otherTCPPorts(t, first) + otherTCPPorts(t, second)
	if ports != 0 {
		t.Errorf("the nodes have %d ports for UCX over TCP", ports)
	}
	admin := s.Admin()
	admin.CAFile = team.CAFile
	path = dial(admin, "ucx").Path()
	if path.Name != "ucx" || path.Encrypted || otherTCPPorts(t, first) < 1 {
		t.Errorf("a client that names UCX took %v", path)
	}
}

func TestNoSecretOrControlCharacterGetsOut(t *testing.T) {
	const nasty = "\x1b[2J\u009b1m\x07\r\nlevel=ERROR \x7f\xff\u202e"
	for _, format := range []string{"text", "json"} {
		s := testutil.NewSecrets(t)
		team, wrong := s.Add("team", auth.ReadWrite, nasty), s.With("a-token-that-nobody-has")
		node := testutil.Shm.Serve(t, "--secrets", s.Dir, "--log-level=debug", "--log-format", format, "--pprof")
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
			_, text := testutil.Page(t, nil, s.Admin(), node.Addr, page)
			shown.WriteString(text)
		}

		// SIGHUP, with a secret in the wrong column and then with the team's line gone.
		tokens := s.Read(auth.TokensFile)
		for _, step := range [][2]string{{"a " + wrong.Token + " admin", "could not reload"}, {regexp.MustCompile(`(?m)^team .*`).ReplaceAllString(tokens, ""), "was revoked"}} {
			must(t, os.WriteFile(s.Path(auth.TokensFile), []byte(step[0]), 0o600))
			node.Signal(syscall.SIGHUP)
			testutil.Await(t, step[1], func() bool { return strings.Contains(node.Log(), step[1]) })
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
		for _, secret := range []string{team.Token, wrong.Token, s.Admin().Token, s.Read(auth.ClusterKeyFile), strings.Split(s.Read(auth.NodeKeyFile), "\n")[2]} {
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
	s := testutil.NewSecrets(t)
	team := s.Add("team", auth.ReadWrite, "team/")
	// The first node reads the secrets while they are clean, so both must come to the same key.
	first := testutil.Shm.Serve(t, "--secrets", s.Dir, "--bootstrap-expect=2", "--partitions=8")
	files := map[string]string{
		"team.token": team.Token, "hosts": "# the nodes\n" + first.Addr + " slots=4",
		"config": fmt.Sprintf("secrets: %s\njoin-file: %s\naddr-file: %[2]s\ntls-ca: %s\ntoken-file: %s\npartitions: 8\nput:\n  if-absent: true", s.Dir, s.Path("hosts"), team.CAFile, s.Path("team.token")),
	}
	for _, name := range []string{auth.TokensFile, auth.ClusterKeyFile, auth.CAFile, auth.NodeCertFile, auth.NodeKeyFile} {
		files[name] = s.Read(name)
	}
	for name, text := range files {
		separator := " \t\r\n\r\n"
		must(t, os.WriteFile(s.Path(name), []byte("\ufeff"+strings.ReplaceAll(text, "\n", separator)+separator), 0o600))
	}
	second := testutil.Shm.Serve(t, "--config", s.Path("config"))
	t.Setenv("RDRAM_CONFIG", s.Path("config"))
	testutil.Await(t, "the cluster", func() bool { _, err := output(t, "status"); return err == nil })
	for _, step := range [][3]string{{first.Addr, "team/k", ""}, {second.Addr, "team/k", "condition failed"}, {second.Addr, "team", "access denied"}} {
		if text, err := output(t, "put", "--addr", step[0], step[1], filepath.Join(s.Dir, "hosts")); (err == nil) != (step[2] == "") || !strings.Contains(text, step[2]) {
			t.Errorf("%q gave %v: %s", step, err, text)
		}
	}
}
