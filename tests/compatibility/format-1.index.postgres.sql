SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE EXTENSION IF NOT EXISTS vector WITH SCHEMA public;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.hal_index_format (
    version integer
);
CREATE TABLE public.hal_index_passages (
    id bigint NOT NULL,
    collection text NOT NULL COLLATE pg_catalog."C",
    source text NOT NULL COLLATE pg_catalog."C",
    text text NOT NULL,
    heading text NOT NULL,
    terms jsonb NOT NULL,
    length integer NOT NULL
)
WITH (toast_tuple_target='8160');
CREATE SEQUENCE public.hal_index_passages_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.hal_index_passages_id_seq OWNED BY public.hal_index_passages.id;
CREATE TABLE public.hal_index_sources (
    collection text NOT NULL COLLATE pg_catalog."C",
    name text NOT NULL COLLATE pg_catalog."C",
    fingerprint text NOT NULL,
    model text NOT NULL,
    passages integer NOT NULL,
    length bigint NOT NULL
);
CREATE TABLE public.hal_index_vectors (
    passage bigint NOT NULL,
    collection text NOT NULL COLLATE pg_catalog."C",
    model text NOT NULL COLLATE pg_catalog."C",
    data public.vector NOT NULL
)
WITH (toast_tuple_target='8160');
ALTER TABLE ONLY public.hal_index_passages ALTER COLUMN id SET DEFAULT nextval('public.hal_index_passages_id_seq'::regclass);
INSERT INTO public.hal_index_format VALUES (1);
INSERT INTO public.hal_index_passages VALUES (1, 'documents:handbook', 'animals.md', 'A dog may come to work on Fridays.', 'Animals > At the office', '{"a": 1, "at": 1, "on": 1, "to": 1, "dog": 1, "may": 1, "the": 1, "anim": 1, "come": 1, "work": 1, "offic": 1, "friday": 1}', 12);
INSERT INTO public.hal_index_passages VALUES (2, 'documents:handbook', 'animals.md', 'The crème brûlée is for people only. 犬は入れません。', 'Animals > Café', '{"is": 1, "for": 1, "the": 1, "入": 1, "犬": 1, "anim": 1, "cafe": 1, "onli": 1, "brule": 1, "creme": 1, "peopl": 1, "せん": 1, "は入": 1, "ませ": 1, "れま": 1, "入れ": 1, "犬は": 1}', 17);
INSERT INTO public.hal_index_passages VALUES (3, 'documents:handbook', 'money.txt', 'Every invoice is paid within 30 days.', '', '{"30": 1, "is": 1, "day": 1, "paid": 1, "everi": 1, "invoic": 1, "within": 1}', 7);
INSERT INTO public.hal_index_sources VALUES ('documents:handbook', 'animals.md', 'da681a345127afbb8986dfc8ba1d2fe8', 'topics None ', 2, 29);
INSERT INTO public.hal_index_sources VALUES ('documents:handbook', 'money.txt', '20693b9fde0f25764e8f3b9878896240', 'topics None ', 1, 7);
INSERT INTO public.hal_index_vectors VALUES (1, 'documents:handbook', 'topics None ', '[1,0,0]');
INSERT INTO public.hal_index_vectors VALUES (2, 'documents:handbook', 'topics None ', '[0,0,1]');
INSERT INTO public.hal_index_vectors VALUES (3, 'documents:handbook', 'topics None ', '[0,1,0]');
SELECT pg_catalog.setval('public.hal_index_passages_id_seq', 3, true);
ALTER TABLE ONLY public.hal_index_passages
    ADD CONSTRAINT hal_index_passages_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.hal_index_sources
    ADD CONSTRAINT hal_index_sources_pkey PRIMARY KEY (collection, name);
ALTER TABLE ONLY public.hal_index_vectors
    ADD CONSTRAINT hal_index_vectors_pkey PRIMARY KEY (passage);
CREATE INDEX hal_index_passages_collection_source_idx ON public.hal_index_passages USING btree (collection, source);
CREATE INDEX hal_index_passages_terms_idx ON public.hal_index_passages USING gin (terms) WITH (gin_pending_list_limit='512');
CREATE INDEX hal_index_vectors_collection_model_idx ON public.hal_index_vectors USING btree (collection, model);
ALTER TABLE ONLY public.hal_index_passages
    ADD CONSTRAINT hal_index_passages_collection_source_fkey FOREIGN KEY (collection, source) REFERENCES public.hal_index_sources(collection, name) ON DELETE CASCADE;
ALTER TABLE ONLY public.hal_index_vectors
    ADD CONSTRAINT hal_index_vectors_passage_fkey FOREIGN KEY (passage) REFERENCES public.hal_index_passages(id) ON DELETE CASCADE;
