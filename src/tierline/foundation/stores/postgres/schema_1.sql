-- Each change is one call, so a client that freezes holds no lock. Each call is safe to repeat.
-- Text that a user or a model chose is UTF-8 in a bytea, which can hold NUL and sorts by code point.

CREATE TABLE tierline.schema_version (version integer NOT NULL);
INSERT INTO tierline.schema_version VALUES (1);

-- One row for each process. `backend` serves the connection that it listens on.
CREATE TABLE tierline.holders (token bigint PRIMARY KEY, backend integer NOT NULL, beat timestamptz NOT NULL);

CREATE SEQUENCE tierline.epochs;
CREATE TABLE tierline.sessions (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, name bytea NOT NULL UNIQUE,
    epoch bigint NOT NULL DEFAULT 0, holder bigint, claim uuid,
    agent bytea, goal bytea, status text, updated timestamptz, owner bytea, questions integer, due timestamptz);
CREATE INDEX sessions_by_update ON tierline.sessions (updated, name) WHERE updated NOTNULL;
CREATE INDEX sessions_by_owner ON tierline.sessions (owner, updated, name) WHERE owner NOTNULL;
CREATE INDEX sessions_that_ask ON tierline.sessions (updated, name) WHERE questions > 0;
CREATE INDEX sessions_by_due ON tierline.sessions (due) WHERE due NOTNULL;

CREATE TABLE tierline.events (
    session bigint NOT NULL, seq bigint NOT NULL, at bigint NOT NULL, version integer NOT NULL, type text NOT NULL,
    path bytea NOT NULL, actor bytea NOT NULL, payload bytea, salt bytea NOT NULL, hash bytea NOT NULL,
    PRIMARY KEY (session, seq));

CREATE TABLE tierline.inbox (
    number bigint GENERATED ALWAYS AS IDENTITY, session bytea NOT NULL, type text NOT NULL,
    version integer NOT NULL, actor bytea NOT NULL, payload bytea NOT NULL, PRIMARY KEY (session, number));

-- A letter may have been taken by the time that its sender tries again.
CREATE TABLE tierline.receipts (key uuid PRIMARY KEY, number bigint NOT NULL, at timestamptz NOT NULL);
CREATE INDEX receipts_by_age ON tierline.receipts (at);

-- An embedding is cast to a vector when it is searched, so that only those who search by meaning need pgvector.
CREATE TABLE tierline.notes (
    owner bytea NOT NULL, number bigint NOT NULL, key bytea NOT NULL, written text, text bytea, taint bytea,
    recipe bytea, embedding real[], PRIMARY KEY (owner, number));

CREATE TABLE tierline.ledger (
    number bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, key uuid, account bytea NOT NULL,
    at float8 NOT NULL, amount float8 NOT NULL, settled boolean NOT NULL DEFAULT false);
CREATE INDEX ledger_by_account ON tierline.ledger (sha256(account), at);

-- The planner's samples would outlast an erasure.
ALTER TABLE tierline.events ALTER payload SET STATISTICS 0, ALTER salt SET STATISTICS 0;
ALTER TABLE tierline.inbox ALTER payload SET STATISTICS 0;
ALTER TABLE tierline.sessions ALTER goal SET STATISTICS 0;
ALTER TABLE tierline.notes ALTER text SET STATISTICS 0, ALTER embedding SET STATISTICS 0;

-- A killed process loses its connection, and a frozen one stops beating. After a restart, all get time to come back.
CREATE FUNCTION tierline.alive(_token bigint) RETURNS boolean LANGUAGE plpgsql STRICT AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM tierline.holders
        WHERE token = _token AND greatest(beat, pg_postmaster_start_time()) > clock_timestamp() - interval '6 s'
        AND (beat < pg_postmaster_start_time() OR EXISTS (SELECT FROM pg_stat_activity WHERE pid = backend)));
END $$;

-- Returns the epoch, or NULL if the session is busy.
CREATE FUNCTION tierline.acquire(_name bytea, _holder bigint, _claim uuid, _force boolean) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    _old tierline.sessions;
BEGIN
    LOOP
        SELECT * INTO _old FROM tierline.sessions WHERE name = _name FOR UPDATE;
        EXIT WHEN FOUND;
        INSERT INTO tierline.sessions (name) VALUES (_name) ON CONFLICT DO NOTHING;
    END LOOP;
    IF _old.claim = _claim THEN
        RETURN _old.epoch;
    ELSIF NOT _force AND (_old.holder = _holder OR tierline.alive(_old.holder)) THEN
        RETURN NULL;
    END IF;
    UPDATE tierline.sessions SET epoch = nextval('tierline.epochs'), holder = _holder, claim = _claim
    WHERE id = _old.id RETURNING epoch INTO _old.epoch;
    RETURN _old.epoch;
END $$;

-- Returns 'stored', 'fenced', or 'astray' if the records do not follow from those that are here.
-- The claim is checked too: a database that has gone back in time gives out the same epochs again.
CREATE FUNCTION tierline.append(
    _name bytea, _epoch bigint, _claim uuid, _erase boolean, _taken bigint[],
    _seq bigint[], _type text[], _version integer[], _at bigint[], _path bytea[], _actor bytea[],
    _payload bytea[], _salt bytea[], _hash bytea[],
    _agent bytea, _goal bytea, _status text, _updated timestamptz, _owner bytea, _questions integer, _due timestamptz
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _id bigint;
    _head bigint;
    _last bigint := _seq[cardinality(_seq)];
BEGIN
    SELECT id INTO _id FROM tierline.sessions WHERE name = _name AND epoch = _epoch AND claim = _claim FOR UPDATE;
    IF NOT FOUND THEN
        RETURN 'fenced';
    END IF;
    _head := coalesce((SELECT seq FROM tierline.events WHERE session = _id ORDER BY seq DESC LIMIT 1), 0);
    IF _seq[1] > _head + 1 THEN
        RETURN 'astray';
    ELSIF _seq[1] <= _head THEN
        PERFORM FROM unnest(_seq, _hash) AS sent (seq, hash)
        JOIN tierline.events kept ON kept.session = _id AND kept.seq = sent.seq WHERE kept.hash <> sent.hash;
        IF FOUND THEN
            RETURN 'astray';
        END IF;
    END IF;
    IF _erase THEN
        UPDATE tierline.events SET payload = NULL, salt = sha256(salt || payload)
        WHERE session = _id AND seq < _seq[1] AND payload NOTNULL;
        DELETE FROM tierline.inbox WHERE session = _name;
    ELSIF cardinality(_taken) > 0 THEN
        DELETE FROM tierline.inbox WHERE session = _name AND number = ANY (_taken);
    END IF;
    INSERT INTO tierline.events (session, seq, type, version, at, path, actor, payload, salt, hash)
    SELECT _id, * FROM unnest(_seq, _type, _version, _at, _path, _actor, _payload, _salt, _hash) AS sent (seq)
    WHERE sent.seq > _head;
    IF _updated NOTNULL AND coalesce(_last >= _head, true) THEN  -- A latecomer must not bring back an old summary.
        UPDATE tierline.sessions SET agent = _agent, goal = _goal, status = _status, updated = _updated,
            owner = _owner, questions = _questions, due = _due
        WHERE id = _id;
    END IF;
    -- A long request is sent in parts, and its client may freeze before the last, which commits. Postgres 17 and up.
    IF current_setting('transaction_timeout', true) NOTNULL THEN
        PERFORM set_config('transaction_timeout', '5s', true);
    END IF;
    RETURN 'stored';
END $$;

CREATE FUNCTION tierline.remove(_name bytea, _epoch bigint, _claim uuid, _again boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _id bigint;
BEGIN
    DELETE FROM tierline.sessions WHERE name = _name AND epoch = _epoch AND claim = _claim RETURNING id INTO _id;
    IF NOT FOUND THEN
        RETURN _again AND NOT EXISTS (SELECT FROM tierline.sessions WHERE name = _name);
    END IF;
    DELETE FROM tierline.events WHERE session = _id;
    DELETE FROM tierline.inbox WHERE session = _name;
    RETURN true;
END $$;

-- Returns the letter's number, or NULL if the inbox is full. The lock makes letters appear in the order of those.
CREATE FUNCTION tierline.post(
    _key uuid, _session bytea, _type text, _version integer, _actor bytea, _payload bytea, _most integer
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    _number bigint;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('tierline.inbox'), hashtext(encode(_session, 'hex')));
    SELECT number INTO _number FROM tierline.receipts WHERE key = _key;
    IF FOUND OR (SELECT count(*) FROM tierline.inbox WHERE session = _session) >= _most THEN
        RETURN _number;
    END IF;
    INSERT INTO tierline.inbox (session, type, version, actor, payload)
    VALUES (_session, _type, _version, _actor, _payload) RETURNING number INTO _number;
    INSERT INTO tierline.receipts VALUES (_key, _number, now());
    DELETE FROM tierline.receipts WHERE key IN (
        SELECT key FROM tierline.receipts WHERE at < now() - interval '1 day' LIMIT 10 FOR UPDATE SKIP LOCKED);
    PERFORM pg_notify('tierline_letters', encode(sha256(_session), 'hex'));
    RETURN _number;
END $$;

-- Returns the note's number, or NULL if its owner has too many.
CREATE FUNCTION tierline.note(_owner bytea, _key bytea, _written text, _text bytea, _taint bytea, _most integer)
RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    _number bigint;
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('tierline.notes'), hashtext(encode(_owner, 'hex')));
    SELECT number INTO _number FROM tierline.notes WHERE owner = _owner AND (key = _key OR text = _text)
    ORDER BY key <> _key LIMIT 1;
    IF NOT FOUND THEN
        INSERT INTO tierline.notes SELECT _owner, coalesce(max(number), 0) + 1, _key, _written, _text, _taint
        FROM tierline.notes WHERE owner = _owner HAVING count(text) < _most RETURNING number INTO _number;
    END IF;
    RETURN _number;
END $$;

CREATE FUNCTION tierline.book(
    _key uuid, _account bytea, _amount float8, _limit float8, _since float8, _at float8, _recent float8,
    OUT _number bigint, OUT _used float8, OUT _oldest float8, OUT _pending boolean
) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('tierline.ledger'), hashtext(encode(_account, 'hex')));
    DELETE FROM tierline.ledger WHERE sha256(account) = sha256(_account) AND at < _since;
    SELECT max(number) FILTER (WHERE ours), coalesce(sum(amount) FILTER (WHERE NOT ours), 0),
        min(at) FILTER (WHERE NOT ours), coalesce(bool_or(NOT ours AND NOT settled AND at > _recent), false)
    INTO _number, _used, _oldest, _pending
    FROM (SELECT *, key IS NOT DISTINCT FROM _key AS ours FROM tierline.ledger) entries
    WHERE sha256(account) = sha256(_account);
    IF _number ISNULL AND _used + _amount <= _limit THEN
        INSERT INTO tierline.ledger (key, account, at, amount) VALUES (_key, _account, _at, _amount)
        RETURNING number INTO _number;
    END IF;
END $$;
